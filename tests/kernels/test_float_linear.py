"""The product with a float weight against float64 torch, on every target."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.nvrtc_builds import HOPPER, TURING, CompileOnly, are_binaries
from tests.support.references import MAT_VEC_BOUNDS, relative_error
from tests.support.targets import CPU_TARGETS, DEVICES, DTYPES, TARGETS, call_on, parametrize
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._ops.float_linear import FloatLinear, float_linear
from torch_metalq._plan.problem import plan_for
from torch_metalq._plan.profiles import APPLE, NVIDIA

F32, F16, BF16 = DTYPES
EPS = 0.25

# Tokens, N, K; the dtypes of x, the weight and the result; and whether a norm adds one, if any.
CASES = {
    "router": (1, 33, 2048, BF16, BF16, BF16, False),
    "float32 router": (3, 5, 1536, F16, F32, F32, True),
    "several rounds": (2, 3, 8232, BF16, F16, F32, False),
    "batch": (7, 9, 520, F32, F32, F32, False),
    "short rows": (1, 700, 16, F16, F16, F16, None),
    "short rows, batch": (5, 515, 8, F32, BF16, F32, True),
    "head": (1, 517, 1048, BF16, BF16, F32, None),
    "head, batch": (2, 513, 1032, F16, F16, F16, False),
    "ragged": (2, 19, 77, F32, F16, F32, False),
    "one value": (1, 1, 1, F32, F32, BF16, None),
}


def random_arguments(tokens, rows, width, x_dtype, weight_dtype, dtype, one_plus):
    # Tokens differ in size, so that one's norm does not serve another.
    x = (torch.randn(tokens, width) * torch.arange(1, tokens + 1)[:, None]).to(x_dtype)
    weight = (torch.randn(rows, width) / width**0.5).to(weight_dtype)
    plain = [x, weight, dtype, torch.randn(rows).to(weight_dtype)]
    if one_plus is None:
        return plain
    return [*plain, torch.randn(width).to(x_dtype), EPS, one_plus, torch.full_like(x, torch.nan)]


def assert_is_right(target, *arguments):
    call = call_on(target.device, "_float_linear", *arguments)
    y = target.backend().run(call).cpu()
    call = call.map(torch.Tensor.cpu)
    x, bound = call.x.double(), MAT_VEC_BOUNDS[call.dtype]
    if call.norm_weight is not None:
        gain = call.norm_weight.double() + call.norm_one_plus
        x = F.rms_norm(x, gain.shape, gain, call.norm_eps)
        if call.normed is None:
            bound = max(bound, MAT_VEC_BOUNDS[call.x.dtype])
        else:
            assert relative_error(call.normed, x) <= MAT_VEC_BOUNDS[call.x.dtype]
            # The product is of the rounded values, as if the norm had run by itself.
            x = call.normed.double()
    exact = F.linear(x, call.weight.double(), None if call.bias is None else call.bias.double())
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, call.dtype, True)
    assert relative_error(y, exact) <= bound
    return y


@parametrize("target", TARGETS)
@parametrize("name", CASES)
def test_each_shape_of_work(target, name):
    assert_is_right(target, *random_arguments(*CASES[name]))


@parametrize("target", CPU_TARGETS)
@parametrize("weight_dtype", DTYPES)
def test_every_remainder_of_tokens_rows_and_width(target, weight_dtype):
    for size in range(1, 36):
        shape = (size % 9 + 1, size * 3 % 37, size)
        assert_is_right(target, *random_arguments(*shape, F32, weight_dtype, F32, None))


@parametrize("target", TARGETS)
def test_the_bias_and_the_normed_copy_are_optional(target):
    x, weight, dtype, bias, *norm, normed = random_arguments(*CASES["batch"])
    y = assert_is_right(target, x, weight, dtype, bias, *norm, normed)
    assert torch.equal(assert_is_right(target, x, weight, dtype, bias, *norm), y)
    assert_is_right(target, x, weight, dtype, None, *norm, normed)
    assert_is_right(target, x, weight, dtype, None, *norm)


@parametrize("target", TARGETS)
def test_leading_dimensions_and_no_tokens(target):
    x, *rest, normed = random_arguments(*CASES["batch"])
    assert_is_right(target, x[:6].view(2, 3, -1), *rest, normed[:6].view(2, 3, -1))
    assert target.run("_float_linear", x[:0], *rest, normed[:0]).shape == (0, 9)


@parametrize("target", TARGETS)
@parametrize("start", [0, 1])
def test_strided_tokens_are_read_in_place_at_any_alignment(target, start):
    x, *rest = random_arguments(*CASES["batch"])
    x = F.pad(x, (start, 8 - start), value=torch.nan)[:, start : start + x.shape[1]]
    assert_is_right(target, x, *rest)
    call = FloatLinear(x, *rest)
    problem, operands = call.prepare()
    given = [argument for argument in call.arguments if isinstance(argument, torch.Tensor)]
    assert list(map(id, operands)) == list(map(id, given))
    assert len(plan_for(problem, APPLE).launches) == 1


@parametrize("target", TARGETS)
@parametrize("name", ["head", "ragged"])
def test_an_infinite_weight_stays_infinite_and_in_its_own_row(target, name):
    x, weight, *rest = random_arguments(*CASES[name])
    weight[2, 0] = torch.inf
    y = target.run("_float_linear", x, weight, *rest)
    assert y[:, 2].isinf().all()
    assert (~y.isfinite()).sum() == len(x)


def test_on_the_cpu_a_tokens_bits_do_not_depend_on_its_batch():
    x, *rest, _ = random_arguments(7, 300, 1000, BF16, BF16, F32, False)
    assert torch.equal(float_linear(x, *rest), torch.stack([float_linear(t, *rest) for t in x]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 8, dtype=torch.float64)}, "x must be float32"),
        ({"x": torch.ones(2, 9)}, r"x must have shape \[..., 8\]"),
        ({"weight": torch.ones(3, 8, dtype=torch.uint8)}, "weight must be float32"),
        ({"weight": torch.ones(8)}, r"weight must have shape \[N, K\]"),
        ({"weight": torch.ones(0, 8)}, "both at least 1"),
        ({"dtype": torch.int32}, "dtype must be float32"),
        ({"bias": torch.ones(3).half()}, "bias must be torch.float32"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[3\]"),
        ({"norm_weight": torch.ones(7)}, r"the norm's weight must have shape \[8\]"),
        ({"norm_weight": None}, "no norm_weight"),
        ({"normed": torch.ones(1, 8)}, r"normed must have shape \[2, 8\]"),
        ({"normed": torch.ones(8, 2).T}, "normed must be contiguous"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = FloatLinear(*random_arguments(2, 3, 8, F32, F32, F32, False))
    float_linear(*good.arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        float_linear(**vars(good) | change)


@parametrize("device", DEVICES)
def test_the_schema_says_what_is_written(device):
    call = call_on(device, "_float_linear", *random_arguments(*CASES["batch"]))
    call.normed.zero_()
    for arguments in (call.arguments, call.arguments[:-1]):
        torch.library.opcheck(
            float_linear, arguments, test_utils=("test_schema", "test_faketensor")
        )


@pytest.mark.usefixtures("needs_nvrtc")
@parametrize("profile, name", [(NVIDIA, "router"), (NVIDIA, "short rows"), (APPLE, "ragged")])
def test_it_compiles_for_nvidia(profile, name):
    runtime = CompileOnly(profile, HOPPER if profile is NVIDIA else TURING)
    ShaderBackend("cuda", runtime, profile).run(FloatLinear(*random_arguments(*CASES[name])))
    assert are_binaries(runtime.binaries)
