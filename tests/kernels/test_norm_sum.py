"""The two operators that end Gemma 4's blocks, against float64 torch on every target."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.nvrtc_builds import HOPPER, CompileOnly, are_binaries
from tests.support.references import MAT_VEC_BOUNDS, ggml_decode, random_weight, relative_error
from tests.support.targets import DTYPES, TARGETS, move, parametrize
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._ops.activated import ActivatedLinear, activated_linear
from torch_metalq._ops.norm_sum import NormSum, norm_sum
from torch_metalq._plan.profiles import NVIDIA

F32, F16, BF16 = DTYPES
PAIR, NEXT = "x_weight other other_weight", "next_weight normed"
EPS = 0.25


def random_call(shape, dtype, names, one_plus=False):
    shapes = {"scale": (1,), **dict.fromkeys(("x", "residual", "other", "normed"), shape)}
    names = f"x weight residual {names}".split()
    tensors = {name: torch.randn(shapes.get(name, shape[-1:])).to(dtype) for name in names}
    return NormSum(**tensors, eps=EPS, one_plus=one_plus)


@parametrize("target", TARGETS)
@parametrize(
    "widths, dtype, names, one_plus",
    [
        ((8, 264, 2048), F32, "", False),
        ((2056, 2816, 4096), BF16, f"scale {PAIR} {NEXT}", False),
        ((64, 1536), F32, f"scale {PAIR} {NEXT}", True),
        ((5376,), F16, NEXT, True),
    ],
)
def test_a_norm_and_its_sum(target, widths, dtype, names, one_plus):
    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight + one_plus, EPS)

    for width in widths:
        call = random_call((3, 1, width), dtype, names, one_plus)
        exact, moved = call.map(torch.Tensor.double), call.map(lambda t: move(t, target.device))
        x = exact.x
        if exact.other is not None:
            x = norm(x, exact.x_weight) + norm(exact.other, exact.other_weight)
        y = (exact.residual + norm(x, exact.weight)) * (exact.scale if "scale" in names else 1)
        assert relative_error(target.backend().run(moved).cpu(), y) <= MAT_VEC_BOUNDS[dtype]
        if exact.normed is not None:
            expected = norm(y, exact.next_weight)
            assert relative_error(moved.normed.cpu(), expected) <= MAT_VEC_BOUNDS[dtype]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": torch.ones(1, 8)}, r"residual must have shape \[2, 8\]"),
        ({"scale": torch.ones(2)}, r"scale must have shape \[1\]"),
        ({"other": None}, "x_weight and other and other_weight must be given together"),
        ({"next_weight": None}, "next_weight and normed must be given together"),
        ({"normed": torch.ones(8, 2).T}, "normed must be contiguous"),
        ({"x_weight": torch.ones(8).half()}, "x_weight must have x's dtype"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = random_call((2, 8), F32, f"scale {PAIR} {NEXT}")
    norm_sum(*good.arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        norm_sum(**vars(good) | change)


def activated_call(tokens, dtype):
    """The factor is one layer's part of a wider tensor."""
    x, factors, bias = (torch.randn(s).to(dtype) for s in ((tokens, 64), (tokens, 3, 40), (40,)))
    return ActivatedLinear(
        x, random_weight(40, 64, "q4_0"), "q4_0", factors[:, 1], "gelu_tanh", bias
    )


@parametrize("target", TARGETS)
@parametrize("tokens", [1, 20])
def test_a_product_that_gates_a_factor(target, tokens):
    call = activated_call(tokens, F32)
    product = F.linear(
        call.x.double(), ggml_decode(call.packed, "q4_0").double(), call.bias.double()
    )
    exact = F.gelu(product, approximate="tanh") * call.factor
    found = target.run(call.name, call.arguments)
    assert relative_error(found, exact) <= (1e-5 if tokens == 1 and target.name != "cpu" else 1e-2)


def test_a_factor_of_another_shape_is_refused():
    call = activated_call(2, F32)
    with pytest.raises(ValueError, match=r"factor must have shape \[2, 40\]"):
        activated_linear(**vars(call) | {"factor": call.factor[:1]})


@pytest.mark.usefixtures("needs_nvrtc")
def test_they_compile_for_nvidia():
    runtime = CompileOnly(NVIDIA, HOPPER)
    backend = ShaderBackend("cuda", runtime, NVIDIA)
    backend.run(random_call((1, 2816), BF16, f"scale {PAIR} {NEXT}"))
    backend.run(random_call((1, 2560), BF16, ""))
    for tokens in (1, 2):
        backend.run(activated_call(tokens, BF16))
    assert are_binaries(runtime.binaries)
