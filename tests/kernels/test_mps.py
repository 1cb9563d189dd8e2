"""The ops on "mps" tensors, through dispatcher, planner, bridge and shader.

On a Mac these use the GPU. On Linux, `make test` runs them on the fake device.
"""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_metalq as mq
from tests.support.expert_cases import (
    float_grouped,
    float_moe,
    op_arguments,
    random_experts,
    random_routing,
)
from tests.support.fused_cases import OPS as FUSED_OPS
from tests.support.fused_cases import call_of as fused_call_of
from tests.support.models import decoded_twin, tiny_model
from tests.support.references import exact_linear, ggml_decode, random_weight, relative_error
from tests.support.targets import move, parametrize
from torch_metalq._ops.operator import OPERATORS

pytestmark = pytest.mark.mps
ops = torch.ops.metalq


def on_mps(*values):
    return [move(value, "mps") if torch.is_tensor(value) else value for value in values]


def call_of(op, tokens):
    """Random CPU arguments, and the exact result."""
    if op in (*FUSED_OPS, "rms_norm", "rotary"):
        arguments, exact = fused_call_of(op, tokens=tokens)
        return arguments, exact()
    x, packed, bias = torch.randn(tokens, 64), random_weight(40, 64, "q4_0"), torch.randn(40)
    experts, (ids, weights) = random_experts(4, 64, 32), random_routing(tokens, 2, 4)
    table, stack = ggml_decode(packed, "q4_0"), ggml_decode(experts.gate_up, "q4_0").double()
    return {
        "linear": ((x, packed, "q4_0", bias), exact_linear(x, packed, "q4_0", bias)),
        "dequantize": ((packed, "q4_0", torch.float32), table),
        "embedding": ((ids, packed, "q4_0", torch.float32), table[ids]),
        "grouped_linear": ((x, ids, experts.gate_up, "q4_0"), float_grouped(x, ids, stack)),
        "moe": (
            (x, ids, weights, *op_arguments(experts, "cpu")),
            float_moe(x, ids, weights, experts),
        ),
    }[op]


_NAMES = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
PUBLIC_OPS = sorted(op for space, _, op in _NAMES if space == "metalq" and not op.startswith("_"))


@parametrize("op", PUBLIC_OPS)
@parametrize("tokens, bound", [(1, 1e-5), (19, 2e-3)])
def test_every_op_is_right_and_a_repeated_call_skips_python(op, tokens, bound, monkeypatch):
    for _ in range(3):
        arguments, exact = call_of(op, tokens)
        assert relative_error(getattr(ops, op)(*on_mps(*arguments)), exact) <= bound
        # The very first call of a process is the one that loads the bridge.
        getattr(ops, op)(*on_mps(*arguments))
        monkeypatch.setattr(OPERATORS[op], "check", None)


def test_a_replay_follows_each_calls_own_offsets():
    x, packed, bias = torch.randn(1000), random_weight(50, 64, "q4_0"), torch.randn(60)
    for _ in range(2):
        for start, row in [(0, 0), (4, 4), (8, 8), (1, 0), (3, 1), (5, 7)]:
            views = (x[start : start + 192].view(3, 64), packed[row : row + 40], "q4_0")
            views += (bias[start : start + 40],)
            assert relative_error(ops.linear(*on_mps(*views)), exact_linear(*views)) <= 1e-5


def test_a_hundred_chained_calls_whose_tensors_die_before_they_run():
    turns = [mq.quantize(torch.linalg.qr(torch.randn(64, 64)).Q, "q8_0") for _ in range(100)]
    exact = torch.randn(1, 64)
    y, *weights = on_mps(exact, *turns)
    for packed in turns:
        y = ops.linear(y, weights.pop(0), "q8_0")
        exact = exact_linear(exact, packed, "q8_0")
    gc.collect()
    assert relative_error(y, exact) <= 1e-5


def test_torchs_own_ops_between_ours():
    x, packed = torch.randn(1, 64), random_weight(64, 64, "q4_0")
    y, weight = on_mps(x, packed)
    for _ in range(3):
        y, x = ops.linear(y.sin(), weight, "q4_0"), exact_linear(x.sin(), packed, "q4_0")
    assert relative_error(y, x) <= 1e-5


def test_four_threads_launch_at_once():
    # torch's own MPS ops are not all thread-safe, so every copy is made on this thread.
    calls = [(op, *call_of(op, 1 + i % 3)) for i in range(8) for op in PUBLIC_OPS]
    ready = [(getattr(ops, op), on_mps(*arguments)) for op, arguments, _ in calls]
    for op, arguments in ready:
        op(*arguments)
    torch.ops._metalq_bridge.forget_replays()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call[0](*call[1]), ready * 3))
    assert max(map(relative_error, results, [exact for *_, exact in calls] * 3)) <= 1e-5


def test_a_compile_error_is_a_python_exception():
    mq.backend("mps")
    source = "kernel void broken(device float* y [[buffer(0)]]) { y[0] = nonsense; }"
    with pytest.raises(RuntimeError, match=r"(?s)could not compile broken.*nonsense"):
        torch.ops._metalq_bridge.compile(source, "broken", 32)


@parametrize("kind, settings", [("llama", {}), ("mixtral", {"num_local_experts": 4})])
def test_a_tiny_model_generates_its_decoded_twins_tokens(kind, settings):
    original = tiny_model(kind, initializer_range=0.3, tie_word_embeddings=False, **settings)
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q4_0")
    twin, prompt = decoded_twin(original, model), torch.arange(3, 15)[None]
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    expected = twin.generate(prompt, **options)
    assert len(expected[0, 12:].unique()) > 6
    assert torch.equal(model.to("mps").generate(prompt.to("mps"), **options).cpu(), expected)


@pytest.mark.fake_mps
def test_launches_never_wait_and_the_stream_commits_as_it_goes():
    from tests.doubles.fake_mps import counters

    arguments = on_mps(*call_of("moe", 19)[0])
    ops.moe(*arguments)
    torch.ops._metalq_bridge.set_commit_interval(32)
    before = counters()
    for _ in range(14):
        ops.moe(*arguments)
    during = counters() - before
    assert (during.dispatches, during.waits, during.compiles) == (70, 0, 0)
    assert during.commits == 2
