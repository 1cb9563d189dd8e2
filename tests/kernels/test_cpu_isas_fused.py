"""The CPU's experts and fused operators, on every instruction set."""

import math

import pytest
import torch

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import (
    DTYPES,
    Norm,
    Weight,
    assert_same_bits,
    error_bound,
    random_tokens,
    random_weight,
    relative_error,
)
from tests.support.expert_cases import ACTIVATIONS, float_moe, random_experts, random_routing

driver = on_every_target


@pytest.mark.parametrize(
    ("format", "inner", "activation", "dtype", "bound"),
    [
        ("q4_0", 96, "silu", torch.bfloat16, 2e-2),
        ("f16", 21, "gelu", torch.float32, 2e-5),
        ("f16", 37, "gelu_tanh", torch.float32, 2e-5),
    ],
)
def test_a_layer_of_experts(driver, format, inner, activation, dtype, bound):
    experts = random_experts(4, 64, inner, (format, format), activation)
    # A fifth of the ids name no expert, and each expert gets more than one run.
    x, (ids, weights) = (5 * torch.randn(130, 64)).to(dtype), random_routing(130, 3, 5)
    y, exact = driver.moe(x, ids, weights, experts, threads=3), float_moe(x, ids, weights, experts)
    assert (y - exact).norm() <= bound * exact.norm()


def random_parts(formats, rows, width, dtype):
    """Every other matrix has a bias."""
    weights = [
        random_weight(format, max(n, 1), width) for format, n in zip(formats, rows, strict=True)
    ]
    return [
        (Weight(w.format, w.packed[:n], w.values[:n]), None if i % 2 else torch.randn(n).to(dtype))
        for i, (w, n) in enumerate(zip(weights, rows, strict=True))
    ]


@pytest.mark.parametrize(
    ("formats", "rows"),
    [
        (("q4_0", "q4_0", "q4_0"), (96, 32, 32)),
        (("q4_0", "q8_0", "q4_1"), (37, 1, 50)),  # alike but for the shift of their codes
        (("q4_k", "f16", "q6_k"), (50, 19, 33)),
        (("q6_k", "bf16", "f16"), (0, 45, 3)),
    ],
)
def test_products_side_by_side_have_the_bits_of_separate_ones(driver, formats, rows):
    for tokens, dtype in zip((1, 3, 66), DTYPES, strict=True):
        parts = random_parts(formats, rows, 256, dtype)
        x = torch.distributions.StudentT(3.0).sample((tokens, 256)).to(dtype)
        apart = [driver.linear(x, weight, bias) for weight, bias in parts if len(weight.packed)]
        assert_same_bits(driver.fused(x, parts, threads=3), torch.cat(apart, dim=1))


@pytest.mark.parametrize(
    ("formats", "width", "gate", "bound"),
    [
        (("q4_0", "q6_k"), 256, "silu", 2e-2),
        (("f16", "bf16"), 77, "gelu", 2e-5),
        (("f16", "f16"), 3, "gelu_tanh", 2e-5),
    ],
)
def test_a_gate_after_a_norm(driver, formats, width, gate, bound):
    parts = random_parts(formats, (133, 133), width, torch.float32)
    x, norm = 30 * torch.randn(66, width), Norm(torch.randn(width), 100.0, width % 2)
    x[5, -1] = math.nan
    gates, ups = (weight.product(norm.exact(x), bias) for weight, bias in parts)
    exact = ups * ACTIVATIONS[gate](gates)
    y = driver.fused(x, parts, norm, gate, threads=3)
    assert torch.equal(y.isnan(), exact.isnan())
    assert relative_error(y.nan_to_num(), exact.nan_to_num()) < bound
    assert_same_bits(driver.fused(x[-1:], parts, norm, gate, threads=2), y[-1:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_residual_takes_a_scaled_product(driver, dtype):
    for format, tokens in [("q4_0", 1), ("bf16", 66)]:
        ((weight, bias),) = parts = random_parts([format], [133], 96, dtype)
        x, residual = random_tokens(tokens, weight).to(dtype), torch.randn(tokens, 133).to(dtype)
        y = driver.fused(x, parts, residual=residual, scale=0.22, threads=2)
        exact = residual + 0.22 * weight.product(x, bias)
        assert relative_error(y, exact) < error_bound(format, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_of_strided_rows(driver, dtype):
    for width in (1, 37, 128):
        x = torch.randn(2, 40, 5, width + 3).to(dtype)[:, :, 1:4, 2:-1].transpose(0, 1)
        norm = Norm(torch.randn(width).to(dtype), 0.25, width % 2)
        y = driver.rms_norm(x, norm, threads=2)
        assert relative_error(y, norm.exact(x)) < error_bound("f16", dtype)


def test_the_norm_takes_values_whose_squares_are_out_of_range(driver):
    x = torch.randn(4, 99) * torch.tensor([1e-35, 1e-22, 1e22, 1e36])[:, None]
    norm = Norm(torch.randn(99), eps=0.0)
    assert relative_error(driver.rms_norm(x, norm), norm.exact(x), dim=1).max() < 1e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotating_strided_heads(driver, dtype):
    for batch, size, rotated in [(1, 64, 64), (2, 81, 42), (2, 2, 2)]:
        x = torch.randn(2, 23, 5, size).to(dtype)[:, :, 1:4].transpose(1, 2)
        cos, sin = torch.randn(batch, 23, 2, rotated).to(dtype).unbind(2)
        exact = x.double()
        first, second = exact[..., :rotated].chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        exact[..., :rotated] = exact[..., :rotated] * cos[:, None] + turned * sin[:, None]
        y = driver.rotary(x, cos, sin, threads=2)
        assert relative_error(y, exact) < error_bound("f16", dtype)
