"""The kernels of recurrent layers against torch and transformers' own code, on every target."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.fused_cases import random_case
from tests.support.nvrtc_builds import HOPPER, TURING, CompileOnly, are_binaries
from tests.support.references import MAT_VEC_BOUNDS, relative_error
from tests.support.targets import (
    CPU_TARGETS,
    DTYPES,
    SHADER_TARGETS,
    TARGETS,
    TEST_ALL,
    call_on,
    parametrize,
)
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._ops.operator import OPERATORS
from torch_metalq._plan.profiles import APPLE, NVIDIA

F32, F16, BF16 = DTYPES
EPS = 0.25


def within_rows(*shape, dtype, skip=8):
    """As a part of a joint product's result is."""
    return torch.randn(*shape[:-1], skip + shape[-1] + 8).to(dtype)[..., skip:-8]


def run(target, op, x, state, *arguments):
    """The result and the new state. The caller's state stays as it is."""
    call = call_on(target.device, op, x, state.clone(), *arguments)
    y = target.backend().run(call).cpu()
    assert (y.dtype, y.is_contiguous()) == (x.dtype, True)
    return y, call.state.cpu()


def conv_arguments(batch, tokens, channels, taps, dtype, has_bias=True):
    state, weight = torch.randn(batch, channels, taps), torch.randn(channels, 1, taps)
    bias = torch.randn(channels).to(dtype) if has_bias else None
    x = within_rows(batch, tokens, channels, dtype=dtype, skip=3)
    return x, state.to(dtype), weight.to(dtype), bias


@parametrize("target", TARGETS)
@parametrize(
    "tokens, taps, dtype, has_bias, silu",
    [
        (1, 4, F32, False, True),
        (2, 4, F32, True, False),
        (21, 4, F32, False, True),
        (1, 3, BF16, True, False),
        (17, 8, F16, True, True),
    ],
)
def test_a_convolution_goes_on_from_its_state(target, tokens, taps, dtype, has_bias, silu):
    x, state, weight, bias = conv_arguments(2, tokens, 139, taps, dtype, has_bias)
    y, after = run(target, "_short_conv", x, state, weight, bias, silu)
    inputs = torch.cat([state, x.mT], dim=-1)
    exact = F.conv1d(
        inputs.double(), weight.double(), bias.double() if has_bias else None, groups=139
    )
    exact = (F.silu(exact) if silu else exact)[..., 1:].mT
    assert relative_error(y, exact) <= MAT_VEC_BOUNDS[dtype]
    assert torch.equal(after, inputs[..., -taps:])


@parametrize("target", TARGETS)
@parametrize(
    "shape, dtype, gate_first",
    [
        ((5, 2, 3, 128), BF16, False),
        ((3, 24), F32, False),
        ((2, 3, 4104), F16, True),
        ((3, 2, 77), F32, True),
    ],
)
def test_a_gated_norm(target, shape, dtype, gate_first):
    x, gate = (within_rows(*shape, dtype=dtype) for _ in range(2))
    weight = torch.randn(shape[-2:] if gate_first else shape[-1:]).to(dtype)
    y = target.run("_gated_norm", x, gate, weight, EPS, gate_first)
    factor = F.silu(gate.double())
    before, after = (factor, 1) if gate_first else (1, factor)
    exact = F.rms_norm(x.double() * before, shape[-1:], eps=EPS) * weight * after
    assert (y.shape, y.dtype) == (shape, dtype)
    assert relative_error(y, exact) <= MAT_VEC_BOUNDS[dtype]


def delta_arguments(batch, tokens, key_heads, group, key_size, value_size, dtype, parameter_dtype):
    heads = key_heads * group
    qkv = torch.randn(batch, tokens, 2 * key_heads * key_size + heads * value_size).to(dtype)
    # As padding is.
    qkv[:1, :1] = 0
    gates = (within_rows(batch, tokens, key_heads, group, dtype=dtype, skip=s) for s in (1, 2))
    parameters = (torch.randn(2, heads) - 1).to(parameter_dtype)
    return qkv, torch.randn(batch, heads, key_size, value_size) / 4, *gates, *parameters


def delta_by_transformers(qkv, state, decay, strength, log_rate, decay_bias):
    (*_, key_heads, group), (*_, key_size, value_size) = decay.shape, state.shape
    *vectors, values = qkv.float().tensor_split(
        [key_heads * key_size, 2 * key_heads * key_size], -1
    )
    return modeling_qwen3_5.torch_recurrent_gated_delta_rule(
        *(x.unflatten(-1, (-1, key_size)).repeat_interleave(group, dim=2) for x in vectors),
        values.unflatten(-1, (-1, value_size)),
        g=-log_rate.float().exp() * F.softplus(decay.flatten(2).float() + decay_bias),
        beta=strength.flatten(2).float().sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


# Batch, tokens, key heads, value heads to each, Dk and Dv; the activations' and parameters' dtypes.
DELTA_CASES = {
    "step": (3, 1, 2, 3, 24, 40, F32, F32),
    "chunks": (2, 35, 1, 2, 40, 8, F32, F32),
    "real heads": (1, 3, 1, 2, 128, 128, BF16, BF16),
    "largest keys": (1, 10, 2, 1, 256, 24, F16, F32),
    "ragged large keys": (1, 9, 1, 1, 136, 72, F16, F32),
}


@parametrize("target", TARGETS)
@parametrize("case", DELTA_CASES)
def test_the_delta_rule_is_transformers(target, case):
    arguments = delta_arguments(*DELTA_CASES[case])
    y, after = run(target, "_gated_delta", *arguments)
    exact, exact_state = delta_by_transformers(*arguments)
    assert relative_error(y.flatten(2, 3), exact) <= MAT_VEC_BOUNDS[y.dtype]
    assert relative_error(after, exact_state) <= MAT_VEC_BOUNDS[F32]


@parametrize("target", [target for target in TARGETS if target.name != "reference"])
def test_a_prompt_may_be_cut_anywhere_without_changing_a_bit(target):
    qkv, state, decay, strength, *parameters = delta_arguments(1, 19, 1, 2, 24, 16, F32, F32)
    whole, final = run(target, "_gated_delta", qkv, state, decay, strength, *parameters)
    for part in (slice(0, 17), slice(17, 18), slice(18, 19), slice(19, 19)):
        gates = (decay[:, part], strength[:, part])
        y, state = run(target, "_gated_delta", qkv[:, part], state, *gates, *parameters)
        assert torch.equal(y, whole[:, part])
    assert torch.equal(state, final)


def counting_calls(tokens):
    """Each operator, its arguments before the count, and which have a row for each token."""
    yield "_short_conv", (*conv_arguments(2, tokens, 139, 4, F32), True), (0,)
    yield "_gated_delta", delta_arguments(2, tokens, 1, 2, 24, 16, F32, F32), (0, 2, 3)


@parametrize("target", TARGETS)
@parametrize("tokens, counts", [(1, (0, 1)), (19, (0, 2, 16, 17, 19))])
def test_only_the_counted_tokens_enter_the_state(target, tokens, counts):
    for op, arguments, by_token in counting_calls(tokens):
        whole, _ = run(target, op, *arguments)
        for count in counts:
            y, state = run(target, op, *arguments, torch.tensor([count]))
            cut = [a[:, :count] if i in by_token else a for i, a in enumerate(arguments)]
            assert torch.equal(y, whole)
            torch.testing.assert_close(state, run(target, op, *cut)[1], rtol=1e-6, atol=1e-6)


@parametrize("target", TARGETS)
@parametrize("count", [-1, 4, 2**32 + 1])
def test_a_count_that_does_not_fit_leaves_the_state_and_raises_or_gives_nan(target, count):
    for op, (x, state, *rest), _ in counting_calls(3):
        call = call_on(target.device, op, x, state.clone(), *rest, torch.tensor([count]))
        if target in SHADER_TARGETS:
            assert target.backend().run(call).isnan().all()
        else:
            with pytest.raises(IndexError, match=f"count must be from 0 to 3, got {count}"):
                target.backend().run(call)
        assert torch.equal(call.state.cpu(), state)


@parametrize("target", TARGETS)
def test_extreme_gates_give_numbers(target):
    qkv, state, decay, strength, log_rate, bias = delta_arguments(1, 4, 1, 2, 24, 16, F32, F32)
    arguments = (qkv, state, 300 * decay, 300 * strength, log_rate + 5, bias)
    y, _ = run(target, "_gated_delta", *arguments)
    assert relative_error(y.flatten(2, 3), delta_by_transformers(*arguments)[0]) <= 1e-5


def state_space_arguments(batch, heads, head_size, size, groups, dtype, parameter_dtype):
    widths = (heads * head_size, heads, groups * size, groups * size)
    x, *rows = (within_rows(batch, n, dtype=dtype, skip=i) for i, n in enumerate(widths))
    state = torch.randn(batch, heads, head_size, size)
    return x, state, *rows, *torch.randn(3, heads).to(parameter_dtype)


@parametrize("target", TARGETS)
@parametrize(
    "case", [(2, 6, 5, 24, 2, F32, F32), (1, 3, 8, 128, 1, BF16, F32), (3, 2, 3, 261, 2, F32, F32)]
)
def test_a_state_space_step_is_transformers(target, case):
    (batch, heads, head_size, size, groups, dtype, _), given = case, state_space_arguments(*case)
    y, after = run(target, "_state_space_step", *given)
    x, state, time_step, inward, outward, log_rate, bias, skip = (t.float().clone() for t in given)
    exact = modeling_mamba2.mamba2_selective_state_update(
        state,
        x.view(batch, heads, head_size),
        time_step[..., None].expand(-1, -1, head_size),
        -log_rate.exp()[:, None, None].expand(-1, head_size, size),
        *(rows.view(batch, groups, size) for rows in (inward, outward)),
        skip[:, None],
        dt_bias=bias[:, None],
        dt_softplus=True,
    )
    assert relative_error(y, exact.flatten(1)) <= MAT_VEC_BOUNDS[dtype]
    assert relative_error(after, state) <= MAT_VEC_BOUNDS[F32]


@parametrize("target", TARGETS)
@parametrize("tokens", [1, 19] if TEST_ALL else [1])
def test_a_delta_nets_four_projections_are_one_product(target, tokens):
    x, formats = torch.randn(tokens, 96).half(), ["q8_0", "q4_0", "q4_0", "q4_0"]
    case = random_case("_four_linear", x, formats, (61, 19, 5, 7), "one_plus", biased=(0, 3))
    case.assert_is_right(target)
    with pytest.raises(ValueError, match="w must be in v's format, q4_0, got q8_0"):
        torch.ops.metalq._four_linear(*case.but(parts=case.parts[::-1]).op_arguments())


def good_call(op, dtype=F32):
    arguments = {
        "_short_conv": conv_arguments(2, 3, 16, 4, dtype),
        "_gated_norm": torch.randn(3, 16).to(dtype),
        "_gated_delta": delta_arguments(2, 3, 1, 2, 16, 8, dtype, dtype),
        "_state_space_step": state_space_arguments(2, 4, 3, 8, 2, dtype, dtype),
    }
    return OPERATORS[op](*arguments[op])


@parametrize("target", CPU_TARGETS[:1])
@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        ("_short_conv", "state", lambda t: t[..., 1:], r"state must have shape \[2, 16, 4\]"),
        ("_short_conv", "state", lambda t: t.mT.contiguous().mT, "must be contiguous"),
        ("_short_conv", "weight", lambda t: t.repeat(1, 1, 3), "from 1 to 8 taps"),
        ("_short_conv", "bias", lambda t: t.half(), "bias must have x's dtype"),
        ("_short_conv", "count", lambda _: torch.ones(1), "count must be torch.int64"),
        ("_gated_delta", "count", lambda _: torch.ones(2).long(), "count must have shape"),
        ("_gated_norm", "gate", lambda t: t[1:], r"gate must have shape \[16\]"),
        ("_gated_norm", "weight", lambda t: t.repeat(2, 1), "weight must have shape"),
        ("_gated_delta", "state", lambda t: t.half(), "state must be torch.float32"),
        ("_gated_delta", "state", lambda t: t[..., :4].clone(), "multiples of 8"),
        ("_gated_delta", "qkv", lambda t: t[..., 8:], r"qkv must have shape \[2, 3, 48\]"),
        ("_gated_delta", "strength", lambda t: t[:1], "strength must have shape"),
        ("_gated_delta", "decay_bias", lambda t: t.half(), "decay_bias must be torch.float32"),
        ("_state_space_step", "inward", lambda t: t[:, :8].repeat(1, 3), "cannot form 3 groups"),
        ("_state_space_step", "skip", lambda t: t[1:], r"skip must have shape \[4\]"),
        ("_state_space_step", "time_step", lambda t: t[:1], "time_step must have shape"),
    ],
)
def test_bad_arguments_are_named(target, op, name, spoil, message):
    # Through the dispatcher, so that the C++ kernel has to refuse them first.
    named = vars(good_call(op))
    target.backend().run(OPERATORS[op](**named))
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(torch.ops.metalq, op)(**named | {name: spoil(named[name])})


@pytest.mark.parametrize(("profile", "capability"), [(NVIDIA, HOPPER), (APPLE, TURING)])
def test_they_compile_for_nvidia(profile, capability):
    runtime = CompileOnly(profile, capability)
    for op in ("_short_conv", "_gated_norm", "_gated_delta", "_state_space_step"):
        ShaderBackend("cuda", runtime, profile).run(good_call(op, BF16))
    case = random_case(
        "_four_linear", torch.randn(1, 256).bfloat16(), ["q5_k", *["q4_k"] * 3], [8] * 4
    )
    ShaderBackend("cuda", runtime, profile).run(OPERATORS[case.op](*case.op_arguments()))
    assert len(runtime.binaries) == 5
    assert are_binaries(runtime.binaries)
