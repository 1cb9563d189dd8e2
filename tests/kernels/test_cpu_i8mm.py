"""The products with Arm's i8mm have the bits of those with dot products.

Nothing else differs between the two builds, so only the latter goes through every kernel's tests.
"""

import math
import signal
from dataclasses import replace

import pytest
import torch

from tests.doubles.cpu_driver.build import TARGETS, started
from tests.doubles.cpu_driver.cases import (
    QUANTISED,
    assert_same_bits,
    random_blocks,
    random_tokens,
    random_weight,
    with_moderate_scales,
)
from tests.support.expert_cases import random_experts, random_routing

pytestmark = pytest.mark.portability

DOTPROD = TARGETS.get("neon_dotprod")
if not (DOTPROD and DOTPROD.emulated_cpu):
    pytest.skip("on Arm, every kernel's tests run on each instruction set", allow_module_level=True)
I8MM = replace(DOTPROD, isa="neon_i8mm", emulated_cpu="max")


@pytest.fixture(scope="module")
def drivers():
    with started(I8MM) as i8mm, started(DOTPROD) as dotprod:
        yield i8mm, dotprod
    assert i8mm.process.returncode == dotprod.process.returncode == 0


def heavy_tailed(*shape):
    """Some of their runs are rounded twice."""
    return torch.distributions.StudentT(3.0).sample(shape)


@pytest.mark.parametrize("format", QUANTISED)
def test_dense_products(drivers, format):
    weight = random_weight(format, 15, 512)  # two panels together, one alone, and part of one
    for tokens, threads in [(1, 1), (2, 1), (3, 1), (64, 1), (67, 3)]:
        x = heavy_tailed(tokens, 512)
        assert_same_bits(*(driver.linear(x, weight, threads=threads) for driver in drivers))


@pytest.mark.parametrize("format", QUANTISED)
def test_extreme_tokens_leave_their_partners_alone(drivers, format):
    blocks = random_blocks(format, 8, 256)
    for row, byte in enumerate([0x00, 0x77, 0x7F, 0x80, 0xFF]):
        blocks[row] = byte
    weight = with_moderate_scales(format, blocks)
    x = heavy_tailed(12, 256)
    x[0], x[1], x[2], x[5, 0], x[6, -1] = 127, -127, 0, math.nan, math.inf
    x[9] *= 1e-37
    x[10] *= 1e30
    assert_same_bits(*(driver.linear(x, weight) for driver in drivers))


@pytest.mark.parametrize("formats", [("q4_0", "q8_0"), ("q4_k", "q6_k"), ("mxfp4", "q4_1")])
def test_products_by_expert(drivers, formats):
    experts = random_experts(4, 256, 256, formats)
    x, routing = heavy_tailed(9, 256), random_routing(9, 2, 4)
    assert_same_bits(*(driver.moe(x, *routing, experts, threads=2) for driver in drivers))


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k"])
def test_control_only_several_tokens_need_i8mm(format, tmp_path):
    weight = random_weight(format, 8, 256)
    x = random_tokens(2, weight)
    # qemu may leave a core file in its folder.
    with started(replace(I8MM, emulated_cpu=DOTPROD.emulated_cpu), tmp_path) as driver:
        driver.linear(x[:1], weight)
        with pytest.raises(AssertionError, match=f"ended with status {-signal.SIGILL}"):
            driver.linear(x, weight)
