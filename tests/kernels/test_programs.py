"""Programs on every target, against the same calls made one by one."""

import gc
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.expert_cases import op_arguments, random_experts, random_routing
from tests.support.references import exact_linear, random_weight, relative_error
from tests.support.targets import DEVICES, TARGETS, Poisoning, parametrize
from torch_metalq._device import device_for, present_device, runtime
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.program import Call, Replayer
from torch_metalq._ops.operator import OPERATORS
from torch_metalq._plan.problem import plan_for
from torch_metalq._plan.profiles import APPLE

aten, ops = torch.ops.aten, torch.ops.metalq
WIDTH = 64

LIBRARY = torch.library.Library("metalq_test_programs", "DEF")
LIBRARY.define("tally(Tensor x, int limit) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
LIBRARY.define("echo(Tensor x, float[] scales, str word, *, bool flip) -> (Tensor[], int, Tensor?)")
elsewhere = torch.ops.metalq_test_programs


def tally(x, limit):
    if (count := int((x > 0).sum())) > limit:
        raise LookupError(f"{count} is too many")
    return x * count


def echo(x, scales, word, *, flip):
    return [x * scale * len(word) * (-1 if flip else 1) for scale in scales], 7, None


LIBRARY.impl("tally", tally, "CompositeExplicitAutograd")
LIBRARY.impl("echo", echo, "CompositeExplicitAutograd")


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def backend_of(target):
    """With its runtime's own replayer, which the tests' wrapper would hide."""
    return target.make_backend()


def call_of(op, *given, results=(), **named):
    rest = op._schema.arguments[len(given) :]
    return Call(op, (*given, *(named.get(a.name, a.default_value) for a in rest)), tuple(results))


def program_of(backend, calls):
    return backend.program([backend.instruction(call) for call in calls])


class Tape(TorchDispatchMode):
    """Whatever an operator returns becomes the place of that result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, given=(), named=None):
        returned = op(*given, **(named or {}))
        used = {t.untyped_storage().data_ptr() for t in tensors_in((given, named))}
        places = [
            None if t.untyped_storage().data_ptr() in used else t for t in tensors_in(returned)
        ]
        self.calls.append(call_of(op, *given, results=places, **(named or {})))
        return returned


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def awkward(x, ids, state):
    """Each kind of argument and of result that a step's leftovers have."""
    rows = torch.cat([x, x * 2, 1 - x], dim=0)
    top, where = rows.topk(3, dim=-1)
    heads = rows.view(1, 2, -1, 16)
    state.mul_(0.5).add_(x[0], alpha=2)
    state[ids] = top[0, :2]
    torch.maximum(state, x[1], out=state)
    return [
        *(rows[:, ids], top, where, *torch.split_with_sizes_copy(x, [24, 40], 1)),
        aten._to_copy(x, dtype=torch.half, layout=torch.strided, device=x.device),
        x.t().clone(memory_format=torch.contiguous_format),
        x.t().exp(),
        aten.where.ScalarOther(x > 0, x, float("-inf")),
        torch.where(x > 0, 1, 0.5),
        # A number must promote as a number, even beside a tensor of no dimensions.
        *(x[0, 0].half() * 0.1, ids[0].int() + 1, ids + True),
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, scale=1),
        torch.nn.functional.gelu(x, approximate="tanh"),
        torch.nn.functional.linear(x, rows, top[:, 0].contiguous()),
        torch.div(ids, 2, rounding_mode="floor"),
        *(x.sum(dim=[]), x.clamp(max=0), x[:0] + 1),
        torch.full((2,), 3, dtype=torch.int32, device=x.device) + ids,
        *elsewhere.echo(x, [1, 2.5], "abc", flip=True)[0],
        elsewhere.tally(x, 1000) + 1,
    ]


@parametrize("target", TARGETS)
def test_leftovers_of_awkward_schemas_give_what_torch_gives(target):
    x, state = torch.randn(2, WIDTH).to(target.device), torch.randn(WIDTH).to(target.device)
    ids = torch.tensor([5, 2]).to(target.device)
    with Tape() as tape:
        places = awkward(x, ids, state)
    backend = backend_of(target)
    instructions = [backend.instruction(call) for call in tape.calls]
    assert {(each.launches, each.is_ours) for each in instructions} == {(1, False)}
    program = backend.program(instructions)
    for turn in range(3):
        x.copy_(torch.randn(2, WIDTH))
        ids.add_(turn)
        expected_state = state.clone()
        expected = awkward(x, ids, expected_state)
        program()
        torch.testing.assert_close([*places, state], [*expected, expected_state])


def layers(target, tokens):
    """Launches with and without scratch, among leftovers; then their input and output."""
    x = torch.randn(tokens, WIDTH).to(target.device)
    packed = random_weight(WIDTH, WIDTH, "q4_0").to(target.device)
    experts = op_arguments(random_experts(4, WIDTH, 32), target.device)
    ids, weights = (t.to(target.device) for t in random_routing(tokens, 2, 4))
    a, b, c, d, y = (torch.full_like(x, torch.nan) for _ in range(5))
    calls = [
        call_of(ops.linear.default, x, packed, "q4_0", results=[a]),
        call_of(aten.tanh.default, a, results=[b]),
        call_of(ops.moe.default, b, ids, weights, *experts, results=[c]),
        call_of(ops.moe.default, c, ids, weights, *experts, results=[None]),
        call_of(ops.moe.default, x, ids, weights, *experts, results=[d]),
        call_of(aten.add_.Tensor, d, c, results=[None]),
        call_of(ops.linear.default, d, packed, "q4_0", results=[y]),
    ]
    return calls, x, y


def one_by_one(target, calls):
    """The last result, from the backend's eager calls on copies of the tensors."""
    copies = {id(t): t.clone() for t in tensors_in([call[1:] for call in calls])}
    for op, *rest, _ in calls:
        arguments, (place,) = tree_map_only(torch.Tensor, lambda t: copies[id(t)], rest)
        if op.namespace == "metalq":
            result = target.backend().run(OPERATORS[op.name().partition("::")[2]](*arguments))
        else:
            result = op(*arguments[:2])
        if place is not None:
            place.copy_(result)
    return place


# The references' programs go through the dispatcher, which here has the CPU's kernels.
KERNEL_TARGETS = [target for target in TARGETS if target.name != "reference"]


@parametrize("target", KERNEL_TARGETS)
@parametrize("tokens", [1, 19])
def test_a_program_gives_the_bits_of_its_calls_and_making_it_runs_nothing(target, tokens):
    (calls, x, y), backend = layers(target, tokens), backend_of(target)
    instructions = [backend.instruction(call) for call in calls]
    assert [each.is_ours for each in instructions] == [c.op.namespace == "metalq" for c in calls]
    assert (instructions[2].launches > 1) == isinstance(backend, ShaderBackend)
    program = backend.program(instructions)
    assert all(place.isnan().all() for place in tensors_in([call.results for call in calls]))
    for _ in range(2):
        x.copy_(torch.randn(x.shape))
        program()
        assert y.isfinite().all()
        assert torch.equal(y, one_by_one(target, calls))


@parametrize("target", KERNEL_TARGETS)
def test_instructions_serve_new_programs_and_outlive_old_ones(target):
    (calls, x, y), backend = layers(target, 1), backend_of(target)
    instructions = [backend.instruction(call) for call in calls]
    old = backend.program(instructions)
    old()
    calls[0] = calls[0]._replace(arguments=(-x, *calls[0].arguments[1:]))
    new = backend.program([backend.instruction(calls[0]), *instructions[1:]])
    del old, instructions
    device_for(y.device).release()
    new()
    assert torch.equal(y, one_by_one(target, calls))
    backend.program([])()


@parametrize("target", KERNEL_TARGETS)
def test_an_operator_that_would_copy_stays_a_call(target):
    packed, backend = random_weight(40, WIDTH, "q4_0"), backend_of(target)
    wide, weight = torch.randn(1, 2 * WIDTH).to(target.device), packed.to(target.device)
    places = torch.zeros(3, 80).to(target.device)
    cases = [
        (wide[:, ::2], places[:1, :40]),
        (wide[:, :WIDTH], places[1:2, ::2]),
        (wide[:, :WIDTH], places[2:, 1:41]),
    ]
    calls = [call_of(ops.linear.default, x, weight, "q4_0", results=[y]) for x, y in cases]
    instructions = [backend.instruction(call) for call in calls]
    assert {each.is_ours for each in instructions} == {target.name == "cpu"}
    program = backend.program(instructions)
    wide.neg_()
    program()
    for x, y in cases:
        assert relative_error(y, exact_linear(x.cpu(), packed, "q4_0")) <= 1e-2


def test_an_operator_with_no_sound_kernel_stays_a_call():
    x, packed = torch.randn(1, WIDTH), random_weight(40, WIDTH, "q4_0")
    call = call_of(ops.linear.default, x, packed, "q4_0", results=[torch.empty(1, 40)])
    backend = ShaderBackend("metal", Poisoning(None), APPLE)
    assert backend.instruction(call).is_ours
    assert not replace(backend, choose=lambda *_: None).instruction(call).is_ours


@parametrize("target", TARGETS)
def test_bad_calls_are_refused_by_name(target):
    backend, x = backend_of(target), torch.ones(1, WIDTH).to(target.device)
    packed = random_weight(40, WIDTH, "q4_0").to(target.device)
    cases = [
        (Call(aten.neg.default, (x, x), (x,)), "aten::neg takes 1 arguments, but was given 2"),
        (call_of(ops.linear.default, x, packed, "q9_9", results=[x]), "q9_9"),
        (call_of(ops.linear.default, x, packed, "q4_0", results=[x]), r"\[1, 40\], but its place"),
        (call_of(aten.neg.default, x, results=[x.half()]), "aten::neg returns .* but its place"),
        (call_of(aten.neg.default, x[0], results=[x]), r"\[64\], but its place .*\[1, 64\]"),
        (call_of(aten.topk.default, x, 1, results=[None]), "returns 2 tensors, but has 1 places"),
        (call_of(aten.mm.default, x, x, results=[None]), "cannot be multiplied"),
    ]
    for call, complaint in cases:
        with pytest.raises((ValueError, RuntimeError), match=complaint):
            program_of(backend, [call])()
    program_of(backend, [call_of(aten.neg_.default, x, results=[None])])()
    assert x.eq(-1).all()


@parametrize("target", TARGETS)
def test_an_exception_from_python_keeps_its_type_and_spoils_nothing(target):
    x, y = torch.ones(2, 4).to(target.device)
    calls = [
        call_of(aten.neg_.default, x, results=[None]),
        call_of(elsewhere.tally.default, x, 3, results=[y]),
        call_of(aten.add_.Tensor, y, 5, results=[None]),
    ]
    program = program_of(backend_of(target), calls)
    with torch.inference_mode(False):
        program()
        with pytest.raises(LookupError, match="4 is too many"):
            program()
        assert not torch.is_inference_mode_enabled()
        assert y.tolist() == [5] * 4
    x[0] = -2
    program()
    assert y.tolist() == [7, 4, 4, 4]


@parametrize("target", TARGETS)
def test_the_callers_autocast_is_ignored(target):
    x, y = torch.randn(2, 8, 8).to(target.device)
    with torch.autocast(target.device, torch.float16):
        program_of(backend_of(target), [call_of(aten.mm.default, x, x, results=[y])])()
    torch.testing.assert_close(y, x @ x)


@parametrize("target", TARGETS)
def test_work_on_the_host_and_random_numbers_are_made_afresh(target):
    count, (y, noise) = torch.zeros(4), torch.zeros(2, 4).to(target.device)
    calls = [
        call_of(aten.add_.Tensor, count, 1, results=[None]),
        call_of(aten.copy_.default, y, count, results=[None]),
        call_of(aten.rand_like.default, y, results=[noise]),
    ]
    program, drawn = program_of(backend_of(target), calls), set()
    for turn in (1, 2, 3):
        program()
        assert y.tolist() == [turn] * 4
        drawn.add(tuple(noise.tolist()))
    assert len(drawn) == 3


@parametrize("device", DEVICES)
def test_two_threads_make_and_run_programs_at_once(device):
    ours, start = device_for(present_device(device)), threading.Barrier(2)
    packed = random_weight(WIDTH, WIDTH, "q4_0").to(device)
    # torch's own MPS ops are not all thread-safe, so there the threads only launch.
    has_leftovers = device != "mps"
    cases = []
    for x, y, z in torch.randn(2, 3, 1, WIDTH).to(device):
        calls = [
            call_of(ops.linear.default, x, packed, "q4_0", results=[y]),
            *[call_of(aten.neg_.default, y, results=[None])] * 2 * has_leftovers,
            call_of(ops.linear.default, y, packed, "q4_0", results=[z]),
        ]
        cases.append((calls, z, ops.linear(ops.linear(x, packed, "q4_0"), packed, "q4_0")))

    @torch.inference_mode()
    def work(calls):
        start.wait()
        for _ in range(20):
            ours.prepare(calls)
            program_of(ours, calls)()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [calls for calls, *_ in cases]))
    assert all(torch.equal(z, expected) for _, z, expected in cases)


@parametrize("target", KERNEL_TARGETS)
def test_a_program_keeps_its_memory_and_frees_it_when_dropped(target):
    calls, x, y = layers(target, 1)
    expected, program = one_by_one(target, calls), program_of(backend_of(target), calls)
    used = tensors_in([call[1:] for call in calls])
    storages = [weakref.ref(t.untyped_storage()) for t in used if t is not y]
    del calls, x, used
    gc.collect()
    assert all(storage() is not None for storage in storages)
    program()
    gc.disable()
    try:
        del program
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()
    assert torch.equal(y, expected)


def test_the_cpu_runs_a_program_without_python():
    (target,) = (target for target in TARGETS if target.name == "cpu")
    (calls, _, y), entered = layers(target, 1), []
    program = program_of(device_for(y.device), calls)
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        program()
    finally:
        sys.setprofile(None)
    assert y.isfinite().all()
    assert entered == ["__call__"]


class Compiling:
    """A runtime that only notes which threads compile which kernels."""

    replayer = Replayer()

    def __init__(self, compiles_on_any_thread):
        self.compiles_on_any_thread, self.compiled = compiles_on_any_thread, []

    def launch(self, plan, operands):
        raise AssertionError("nothing may run")

    def compile(self, launch):
        self.compiled.append((launch.kernel, threading.current_thread()))
        raise RuntimeError("this is left for the instruction to report")


@parametrize("on_any_thread", [False, True])
def test_preparing_compiles_each_kernel_once(on_any_thread, monkeypatch):
    monkeypatch.setattr(runtime, "_cores", lambda: 4)
    backend = ShaderBackend("metal", Compiling(on_any_thread), APPLE)
    calls, *_ = layers(TARGETS[-1], 19)
    backend.prepare(calls, lambda problem: plan_for(problem, APPLE))
    kernels, threads = zip(*backend.runtime.compiled, strict=True)
    plans = [each.lowered.plan for each in map(backend.instruction, calls) if each.is_ours]
    assert Counter(kernels) == Counter({kernel for plan in plans for kernel in plan.kernels})
    assert (threading.current_thread() in threads) != on_any_thread


@pytest.mark.fake_mps
def test_a_run_of_launches_never_waits_or_allocates_and_commits_as_it_goes():
    from tests.doubles.fake_mps import counters

    (target,) = (target for target in TARGETS if target.name == "mps")
    (calls, _, y), device = layers(target, 1), device_for(present_device("mps"))
    calls = [call for call in calls if call.op.namespace == "metalq"]
    calls[1].arguments[0].normal_()
    device.prepare(calls)
    instructions = [device.instruction(call) for call in calls] * 8
    program, launches = device.program(instructions), sum(each.launches for each in instructions)
    torch.ops._metalq_bridge.set_commit_interval(32)
    before = counters()
    program()
    spent = counters() - before
    assert (spent.dispatches, spent.commits) == (launches, launches // 32)
    assert spent.commits > 1
    assert (spent.waits, spent.allocations, spent.fallbacks) == (0, 0, 0)
    del program, instructions
    assert torch.equal(y, one_by_one(target, calls))
