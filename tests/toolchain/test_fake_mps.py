"""The fake MPS device, and the raw bridge on it."""

import copy
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from tests.doubles.fake_mps import (
    abort_message,
    aborting,
    counters,
    inject,
    kernels_off,
    on_fake_device,
    peek,
)
from tests.doubles.fake_mps.native import native
from torch_metalq._base.native_libraries import load_mps_bridge

pytestmark = pytest.mark.slow

ROUTES = ["bridge", "compile_shader"]

# Order matters to it, and an int64 that arrived narrowed would change the result.
AFFINE = """
#include <metal_stdlib>
kernel void affine(const device long* x [[buffer(0)]],
                   device long* y [[buffer(1)]],
                   constant long* params [[buffer(2)]],
                   uint i [[thread_position_in_grid]]) {
  y[i] = x[i] * params[0] + params[1];
}
"""

POKE = """
#include <metal_stdlib>
template <typename T>
kernel void poke_as(device T* bytes [[buffer(0)]], constant long* params [[buffer(1)]]) {
  bytes[params[0]] = T(7);
}
template [[host_name("poke")]] [[kernel]] decltype(poke_as<uchar>) poke_as<uchar>;
"""


@cache
def bridge():
    load_mps_bridge()
    return torch.ops._metalq_bridge


def launcher(route, source=AFFINE, name="affine", threads=32):
    """A function that launches the kernel on some tensors, with one block of parameters."""
    if route == "compile_shader":
        kernel = getattr(torch.mps.compile_shader(source), name)
        return lambda tensors, params, groups=1: kernel(
            *tensors, params, threads=groups * threads, group_size=threads
        )
    number = bridge().compile(source, name, threads)
    return lambda tensors, params, groups=1: bridge().launch(
        tensors, 0, [number, groups, len(tensors), *range(len(tensors)), len(params), *params]
    )


def counting(length=32):
    return torch.arange(length).to("mps")


# Tensors


@on_fake_device
def test_torch_sees_the_device():
    assert torch.backends.mps.is_available()
    assert torch.mps.device_count() == 1
    assert bridge().device_name() == torch.backends.mps.get_name() == "Fake Metal device"


@on_fake_device
def test_a_data_pointer_is_the_buffer_object():
    x = counting()
    buffer = x.untyped_storage().data_ptr()
    assert native().fake_mps_contents(buffer) != buffer
    assert peek(x[3:]).tolist() == list(range(3, 32))
    assert torch.empty(0, 4, device="mps").untyped_storage().data_ptr() == 0


@on_fake_device
def test_new_and_reused_buffers_are_poisoned():
    first = torch.empty(777, dtype=torch.uint8, device="mps")
    assert first.eq(0xFF).all()
    buffer = first.zero_().data_ptr()
    del first
    second = torch.empty(777, dtype=torch.uint8, device="mps")
    assert second.data_ptr() == buffer
    assert second.eq(0xFF).all()


@on_fake_device
def test_a_big_buffer_commits_only_the_pages_touched():
    poke = launcher("bridge", POKE, "poke", 1)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    big = torch.empty(2**32 + 64, dtype=torch.uint8, device="mps")
    big[-4:] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8).to("mps")
    poke([big], [2**32 + 61])
    poke([big[2**32 :]], [63])
    assert big[-4:].tolist() == [1, 7, 3, 7]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 100_000


@on_fake_device
def test_views_and_writing_ops_behave_as_on_the_cpu():
    def results(device):
        base = torch.arange(24.0, device=device).view(4, 6)
        base[1:, ::2].t().mul_(-2)
        base[torch.tensor([0, 2]), 1] = 9
        torch.add(base[0], base[1], out=base[3])
        grown = torch.empty(0, device=device)
        assert torch.cat([base, base], out=grown) is grown
        kept = base.clone().resize_(5, 6)[:4]
        whole = torch.empty(0, device=device).set_(base[2:].untyped_storage())
        waves = torch.nn.functional.conv1d(base[None], base[:2, :4, None])
        halves = base.t().to(torch.bfloat16).contiguous().view(torch.int16)
        return [base, grown, kept, whole, waves, halves, *base.t().sort(), *copy.deepcopy([base])]

    for ours, expected in zip(results("mps"), results("cpu"), strict=True):
        assert ours.is_mps
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=0, check_stride=True)


@on_fake_device
def test_what_a_mac_refuses_is_refused():
    with pytest.raises(TypeError, match="float64"):
        counting().double()
    with pytest.raises(RuntimeError, match="both mps and cpu"):
        torch.cat([counting(), torch.arange(32)])
    with torch.library._scoped_library("fake_mps_cpu_only", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", torch.clone, "CPU")
        with pytest.raises(NotImplementedError, match="no kernel for MPS"):
            torch.ops.fake_mps_cpu_only.same(counting())


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("mixtral", {"num_local_experts": 4})]
)
@on_fake_device
def test_a_model_generates_and_learns_as_on_the_cpu(kind, settings):
    # Only the child should pay for importing transformers.
    from tests.support.models import tiny_model

    def results(model):
        ids = torch.tensor([[1, 5, 9, 3]], device=model.device)
        tokens = model.generate(ids, max_new_tokens=6, do_sample=False)
        model(tokens, labels=tokens).loss.backward()
        return [tokens, *(parameter.grad for parameter in model.parameters())]

    torch.manual_seed(0)
    model = tiny_model(kind, tie_word_embeddings=False, **settings)
    ours = results(copy.deepcopy(model).to("mps"))
    assert all(tensor.is_mps for tensor in ours)
    torch.testing.assert_close([tensor.cpu() for tensor in ours], results(model))


# Launches


@pytest.mark.parametrize("route", ROUTES)
@on_fake_device
def test_a_launch_honours_offsets_groups_and_int64_parameters(route):
    x, y = counting(100), counting(100)
    launcher(route)([x[3:], y[5:]], [-(2**33), 2**40 + 1], groups=2)
    expected = torch.arange(100)
    expected[5:69] = torch.arange(3, 67) * -(2**33) + 2**40 + 1
    assert torch.equal(y.cpu(), expected)


@pytest.mark.parametrize("route", ROUTES)
@on_fake_device
def test_work_waits_for_a_synchronisation(route):
    affine, x = launcher(route), counting()
    before = counters()
    affine([x, x], [1, 10])
    spent = counters() - before
    assert (spent.dispatches, spent.executions, spent.waits, spent.commits) == (1, 0, 0, 0)
    assert peek(x)[0] == 0
    torch.mps.synchronize()
    spent = counters() - before
    assert (spent.executions, spent.waits) == (1, 1)
    assert peek(x)[0] == 10


@on_fake_device
def test_both_routes_and_aten_share_one_order():
    x = counting()
    launcher("bridge")([x, x], [2, 1])
    launcher("compile_shader")([x, x], [3, 0])
    launcher("bridge")([x, x], [1, 5])
    x.neg_()
    launcher("bridge")([x, x], [1, 1])
    assert x.tolist() == [1 - ((2 * i + 1) * 3 + 5) for i in range(32)]


@pytest.mark.parametrize("pool_emptied", [False, True])
@on_fake_device
def test_pending_work_outlives_its_tensors(pool_emptied):
    affine, x, y = launcher("bridge"), counting(), counting()
    buffer = x.data_ptr()
    affine([x, y], [2, 0])
    del x
    if pool_emptied:
        torch.mps.empty_cache()
    successor = torch.empty_like(y)
    assert (successor.data_ptr() == buffer) != pool_emptied
    affine([y, successor], [1, 1])
    assert y.tolist() == list(range(0, 64, 2))
    assert successor.tolist() == list(range(1, 64, 2))


@on_fake_device
def test_one_call_encodes_a_whole_program():
    affine, poke = bridge().compile(AFFINE, "affine", 32), bridge().compile(POKE, "poke", 1)
    x, y, z = counting(), counting(), counting()
    launches = [[affine, 1, 2, 0, 2, 2, 3, 0], [poke, 1, 1, 2, 1, 0], [affine, 1, 2, 2, 1, 2, 1, 1]]
    bridge().launch([x, y, z], 1, [number for launch in launches for number in launch])
    assert y.tolist() == [8, *(3 * i + 1 for i in range(1, 32))]


@on_fake_device
def test_a_launch_joins_the_encoder_that_another_op_left_open():
    affine, x = launcher("bridge"), counting()
    before = counters()
    affine([x, x], [1, 1])
    assert (counters() - before).encoders == 1
    y = torch.neg(x)
    before = counters()
    affine([y, y], [2, 0])
    assert (counters() - before).encoders == 0
    assert y.tolist() == list(range(-2, -66, -2))


@pytest.mark.parametrize(("interval", "commits"), [(0, 0), (1, 10), (4, 2)])
@on_fake_device
def test_the_stream_commits_at_the_interval(interval, commits):
    affine, x = launcher("bridge"), counting()
    before = counters()
    bridge().set_commit_interval(interval)
    for _ in range(10):
        affine([x, x], [1, 1])
    bridge().set_commit_interval(0)
    spent = counters() - before
    assert (spent.commits, spent.waits, spent.executions) == (commits, 0, 0)
    assert x[0] == 10


@on_fake_device
def test_each_command_buffer_gets_one_handler_and_ends_one_encoder():
    affine, x = launcher("bridge"), counting()
    before = counters()
    bridge().set_commit_interval(4)
    for _ in range(10):
        affine([x, x], [1, 1])
    bridge().set_commit_interval(0)
    torch.mps.synchronize()
    spent = counters() - before
    assert (spent.handlers, spent.ended_encoders, spent.host_waits) == (3, 3, 1)


@on_fake_device
def test_only_the_waits_that_a_mac_would_make_are_the_hosts():
    def host_waits(action):
        before = counters()
        action()
        return (counters() - before).host_waits

    x, source = counting(), torch.arange(32)
    waiting = [x.tolist, x[0].item, lambda: x.copy_(source), torch.mps.synchronize]
    queued = [x.neg, x.clone, lambda: x.copy_(source, non_blocking=True)]
    assert list(map(host_waits, waiting + queued)) == [1] * 4 + [0] * 3
    source += 1
    assert x[0] == 1, "a copy that does not block reads its source late"


@on_fake_device
def test_confirming_waits_for_the_marked_work_and_no_more():
    affine, x = launcher("bridge"), counting()
    affine([x, x], [1, 1])
    mark = bridge().watch_work()
    counting().copy_(torch.arange(32))
    affine([x, x], [1, 10])
    bridge().confirm_work(mark)
    assert peek(x)[0] == 1
    bridge().confirm_work()
    assert peek(x)[0] == 11


@on_fake_device
def test_an_abort_reaches_its_own_thread_even_if_another_hears_first():
    affine, x = launcher("bridge"), counting()
    with aborting():
        affine([x, x], [1, 1])
        assert x[0] == 0
    with ThreadPoolExecutor(1) as pool:
        assert "GPU Timeout" in str(pool.submit(affine, [x, x], [1, 1]).exception())
    with pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
        affine([x, x], [1, 1])
    affine([x, x], [1, 5])
    assert x[0] == 5


@on_fake_device
def test_four_threads_compile_launch_and_wait_at_once():
    start = threading.Barrier(4)

    def count_up(step):
        start.wait()
        affine = launcher(ROUTES[step == 4], AFFINE + "// For the threads.\n")
        x = counting()
        for turn in range(300):
            y = torch.empty_like(x)
            affine([x, y], [1, step])
            x = y.clone() if turn % 50 == 0 else y
        return x.tolist()

    bridge().set_commit_interval(7)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(count_up, [1, 2, 3, 4]))
    bridge().set_commit_interval(0)
    assert results == [[i + 300 * step for i in range(32)] for step in [1, 2, 3, 4]]


@pytest.mark.parametrize("route", ROUTES)
@on_fake_device
def test_with_kernels_off_dispatches_are_counted_and_dropped(route):
    affine, x = launcher(route), counting()
    before = counters()
    with kernels_off():
        affine([x, x], [1, 100])
    affine([x, x], [1, 1])
    assert x[0] == 1
    assert (counters() - before).dispatches == 2


@on_fake_device
def test_a_malformed_program_raises_and_encodes_nothing():
    kernel = bridge().compile(AFFINE, "affine", 32)
    operands = [counting(), counting(), torch.empty(0, device="mps")]
    good = [kernel, 1, 2, 0, 1, 2, 1, 0]
    programs = [
        *((good[:length], "malformed") for length in range(1, len(good))),
        ([kernel, 1, -1, 0, 1, 2, 1, 0], "malformed"),
        ([kernel, 1, 31, *[0] * 31, 2, 1, 0], "malformed"),
        ([kernel, 1, 2, 0, 1, 0], "malformed"),
        ([kernel, 1, 2, 0, 1, 513, *[0] * 513], "malformed"),
        ([kernel, 0, *good[2:]], "at least one threadgroup"),
        *(([number, *good[1:]], "no kernel has number") for number in (-1, 10**6)),
        *(([kernel, 1, 2, 0, index, 2, 1, 0], "missing or has no storage") for index in (-1, 2, 3)),
    ]
    before = counters()
    for program, complaint in programs:
        with pytest.raises(RuntimeError, match=complaint):
            bridge().launch(operands, 1, good + program)
    with pytest.raises(RuntimeError, match="a tensor on cpu"):
        bridge().launch([operands[0], torch.arange(32)], 1, good)
    assert (counters() - before).dispatches == 0
    bridge().launch(operands, 1, [kernel, 1, 30, *[0] * 30, 512, *[0] * 512])
    assert (counters() - before).dispatches == 1


# Compiling. The bridge remembers a source with its thread count, so each test has its own count.


@on_fake_device
def test_the_bridge_compiles_a_kernel_once():
    before = counters()
    assert bridge().compile(AFFINE, "affine", 64) == bridge().compile(AFFINE, "affine", 64)
    assert (counters() - before).compiles == 1


@pytest.mark.parametrize(
    ("route", "error"), [("bridge", RuntimeError), ("compile_shader", SyntaxError)]
)
@on_fake_device
def test_compile_errors_are_python_exceptions(route, error):
    with pytest.raises(error, match="undeclared identifier 'parameters'"):
        launcher(route, AFFINE.replace("params[0]", "parameters[0]"))
    with pytest.raises(RuntimeError, match=r"no kernel of that name|no function named"):
        launcher(route, AFFINE, "another")
    with inject("^aff", compile_error="no room"), pytest.raises(error, match="no room"):
        launcher(route, threads=8)
    # Neither the fault nor the failure is remembered, and other names were never affected.
    x = counting()
    with inject("^poke$", compile_error="no room"):
        launcher(route, threads=8)([x, x], [1, 1])
    assert x[7:9].tolist() == [8, 8]


@pytest.mark.parametrize("route", ROUTES)
@on_fake_device
def test_an_injected_edit_changes_what_runs(route):
    x = counting()
    with inject("affine", edit=lambda source: source.replace("+ params", "- params")):
        launcher(route, threads=4)([x, x], [1, 10])
    assert x[0] == -10


@on_fake_device
def test_the_thread_limit_holds_on_both_routes():
    for threads in (0, 257):
        with pytest.raises(RuntimeError, match=f"needs {threads} threads .* up to 256"):
            bridge().compile(AFFINE, "affine", threads)
    with inject("affine", max_threads=96):
        with pytest.raises(RuntimeError, match=r"needs 128 threads .* up to 96"):
            bridge().compile(AFFINE, "affine", 128)
        at_the_limit = launcher("bridge", threads=96)
        kernel = torch.mps.compile_shader(AFFINE).affine
    assert (kernel.max_threads_per_threadgroup, kernel.thread_execution_width) == (96, 32)
    x = counting(128)
    with pytest.raises(ValueError, match="at most 96"):
        kernel(x, x, [1, 1], threads=128, group_size=128)
    at_the_limit([x, x], [1, 1])
    assert x[95:97].tolist() == [96, 96]


@on_fake_device
def test_compile_shader_takes_torchs_defaults_and_refuses_what_torch_does():
    library = torch.mps.compile_shader(AFFINE + POKE)
    assert dir(library) == ["affine", "poke"]
    x = counting(512)
    library.affine(x, x, (1, 1))
    assert x.tolist() == list(range(1, 513))
    for arguments in [(x, x, []), (x, x, "text"), (x, x, [1, 0.5]), (x, x.cpu(), [1, 1])]:
        with pytest.raises(RuntimeError):
            library.affine(*arguments)


# Aborts

MISTAKES = {
    "encoder taken off the queue": "the encoder was taken off the queue",
    "encoder used off the queue": "the encoder was used off the queue",
    "command buffer taken off the queue": "the command buffer was taken off the queue",
    "commit off the queue": "the stream was synchronised off the queue",
    "encoder ended": "the encoder was ended",
    "encoder kept": "kept from an earlier block",
    "encoder used after a commit": "after the stream ended it",
    "second encoder": "a second encoder",
    "allocation": "an allocation on the queue",
    "wait on the queue": "deadlocks",
    "exception": "an exception left a block",
    "no pool": "autoreleased with no pool",
    "released pipeline": "an object that was released",
    "no pipeline": "no pipeline set",
    "no function": "with no function",
    "fast maths": "with safe maths",
    "default language": "Metal 3.1 or later",
    "unbound slot": "slot 1 of poke was not bound",
    "stale slot": "slot 0 of poke was not bound",
    "nil buffer": "slot 0 of poke was not bound",
    "slot 31": "there is no slot 31",
    "data_ptr": "not a buffer",
    "freed buffer": "after its tensor was freed",
    "offset": "offset 1024 is outside a buffer of 1024 bytes",
    "long bytes": "not 4097",
    "threads": "more threads than the 256",
    "empty grid": "a grid axis of 0",
}


def make_mistake(mistake):
    native().fake_mps_make_mistake(mistake.encode(), POKE.encode(), b"poke")


@on_fake_device
def test_the_faulty_bridge_passes_when_it_makes_no_mistake():
    assert abort_message(lambda: make_mistake("none")) is None


@pytest.mark.parametrize("mistake", MISTAKES)
@on_fake_device
def test_a_breach_of_the_contract_aborts(mistake):
    printed = abort_message(lambda: make_mistake(mistake))
    assert MISTAKES[mistake] in (printed or ""), printed


@pytest.mark.parametrize(
    ("index", "report"),
    [
        (0, None),
        (99, None),
        (100, "poke wrote outside buffer 0"),
        (-1, "poke wrote outside buffer 0"),
        (112, "poke touched memory outside its buffers"),
        (-100_000, "poke touched memory outside its buffers"),
    ],
)
@on_fake_device
def test_an_overrun_aborts(index, report):
    def overrun():
        poke([torch.empty(100, dtype=torch.uint8, device="mps")], [index])
        torch.mps.synchronize()

    poke = launcher("bridge", POKE, "poke", 1)
    assert abort_message(overrun) == (report and f"fake MPS: {report}\n")


@on_fake_device
def test_a_fault_that_the_simulator_finds_aborts():
    def diverge():
        affine([x, x], [1, 0])
        torch.mps.synchronize()

    barrier = "if (i) metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); y[i] ="
    affine, x = launcher("bridge", AFFINE.replace("y[i] =", barrier)), counting()
    assert "affine faulted: divergent control flow" in abort_message(diverge)


@on_fake_device
def test_a_broken_injection_does_not_pass_for_a_compile_error():
    with inject("affine", edit=lambda source: 1 / 0):
        printed = abort_message(lambda: bridge().compile(AFFINE, "affine", 2))
    assert "ZeroDivisionError" in printed
    assert "the compiler raised an exception of its own" in printed


# The child process


@on_fake_device
def misbehave(how):
    if how == "abort":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    assert how == "not at all", "a failed assertion"


@pytest.mark.parametrize(("how", "report"), [("fail", "a failed assertion"), ("abort", "died")])
def test_a_failure_in_the_child_fails_the_test(how, report):
    misbehave(how="not at all")
    with pytest.raises(pytest.fail.Exception, match=report):
        misbehave(how=how)
