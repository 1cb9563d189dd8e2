"""The CPU's decoders and plain products, on every instruction set."""

import itertools
import math

import pytest
import torch

import torch_metalq as mq
from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import (
    DTYPES,
    FACTORS,
    FORMATS,
    QUANTISED,
    Weight,
    assert_same_bits,
    error_bound,
    random_blocks,
    random_tokens,
    random_weight,
    relative_error,
    with_moderate_scales,
)
from tests.support.references import with_tails

driver = on_every_target


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_equals_ggml(driver, format):
    for (rows, width), dtype in itertools.product([(1, 1), (5, 99), (37, 576), (3, 4609)], DTYPES):
        weight = random_weight(format, rows, width)
        expected = weight.values.to(dtype)
        assert_same_bits(driver.dequantize(weight, dtype, threads=2), expected)
        ids = torch.randint(rows, (7,))
        assert_same_bits(driver.dequantize(weight, dtype, ids, row_gap=3), expected[ids])


@pytest.mark.parametrize("format", QUANTISED)
def test_any_bytes_decode_as_in_ggml(driver, format):
    """Every entry of a grid, and scales that are zero, subnormal, huge, infinite or NaN."""
    blocks = random_blocks(format, 16, 64 * mq.FORMATS[format].block_size)
    for offset in FACTORS.get(format, [0]):
        for row, factor in enumerate([0.0, -0.0, 2**-24]):
            blocks[row, :, offset : offset + 2] = torch.tensor([factor]).half().view(torch.uint8)
    blocks[-4:, :, 0] = torch.arange(256).view(4, 64)  # MXFP4's exponent, or a scale of NVFP4
    weight = Weight.of(format, with_tails(blocks, format))
    assert_same_bits(driver.dequantize(weight, torch.float32), weight.values)


@pytest.mark.parametrize("format", QUANTISED)
def test_whole_panels_end_with_their_tensor(driver, format):
    """Partial panels are copied, so only whole ones show the sanitizer a read beyond a block."""
    weight = random_weight(format, 32, 1)
    x = random_tokens(3, weight)
    result = driver.linear(x, weight)
    assert relative_error(result, weight.product(x)) < error_bound(format)
    assert_same_bits(driver.linear(x[:1], weight), result[:1])


@pytest.mark.parametrize("format", ["f16", "bf16", "q4_0"])
def test_every_sixteen_bit_pattern_converts_exactly(driver, format):
    """As weights and as scales: zeros, subnormals, ties, overflow, infinities and NaNs."""
    packed = torch.arange(-(2**15), 2**15).short().view(torch.uint8).view(-1, 2)
    if format == "q4_0":
        codes = torch.randint(256, (len(packed), 16), dtype=torch.uint8)
        packed = torch.cat([packed, codes], dim=1)
    weight = Weight.of(format, packed.view(64, -1))
    for dtype in DTYPES:
        assert_same_bits(driver.dequantize(weight, dtype), weight.values.to(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_ragged_products_meet_the_contract(driver, format):
    shapes = [(1, 250, 1), (1, 61, 96), (2, 47, 7), (3, 65, 577), (65, 33, 100), (130, 3, 31)]
    for index, ((tokens, rows, width), dtype) in enumerate(itertools.product(shapes, DTYPES)):
        weight = random_weight(format, rows, width)
        x = random_tokens(tokens, weight).to(dtype)
        bias = torch.randn(rows).to(dtype) if index % 2 else None
        result = driver.linear(x, weight, bias, threads=2, row_gap=index % 4)
        error = relative_error(result, weight.product(x, bias))
        assert error < error_bound(format, dtype), (tokens, rows, width, dtype)


@pytest.mark.parametrize("format", QUANTISED)
def test_integer_sums_are_exact_even_at_their_largest(driver, format):
    """Activations that int8 holds exactly leave no error for a saturated sum to hide in."""
    blocks = random_blocks(format, 40, 256)
    for row, byte in enumerate([0x00, 0x77, 0x7F, 0x80, 0xFF]):
        blocks[row] = byte
    weight = with_moderate_scales(format, blocks)
    x = torch.randint(-127, 128, (4, 256)).float()
    x[0], x[1], x[2:, ::32] = 127, -127, 127
    together = driver.linear(x, weight)
    assert relative_error(together, weight.product(x), dim=1).max() < 1e-5
    # One token has a kernel of its own.
    assert_same_bits(torch.cat([driver.linear(token[None], weight) for token in x]), together)


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q2_k"])
def test_outliers_do_not_drown_their_neighbours(driver, format):
    weight = random_weight(format, 256, 1024)
    x = random_tokens(6, weight)
    # One scale for 32 values alone leaves an error above 1% in the first three.
    x[0, ::32] = 60
    x[1, 5::256] = -200
    x[2] = x[2] * (torch.arange(1024) < 32) + 100 * (torch.arange(1024) == 9)
    x[3:] = torch.distributions.StudentT(2.0).sample((3, 1024))
    assert relative_error(driver.linear(x, weight), weight.product(x), dim=1).max() < 1e-2


def test_heavy_tails_are_rounded_nearly_as_well_as_normal_ones(driver):
    """Such as a gate leaves. One scale for 32 values alone gives over 0.7%."""
    weight = random_weight("q4_0", 256, 1024)
    x = random_tokens(16, weight) * random_tokens(16, weight)
    assert relative_error(driver.linear(x, weight), weight.product(x)) < 6e-3


@pytest.mark.parametrize("format", ["q4_0", "q2_k", "mxfp4", "f16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations_keep_their_range(driver, format, dtype):
    weight = random_weight(format, 128, 256)
    magnitudes = torch.tensor([1e-37, 1e-25, 1e5, 1e25, 1e36, 0])
    x = (random_tokens(len(magnitudes), weight) * magnitudes[:, None]).to(dtype)
    result = driver.linear(x, weight)
    errors = relative_error(result[:-1], weight.product(x[:-1]), dim=1)
    assert errors.max() < error_bound(format, dtype)
    assert not result[-1].any()


@pytest.mark.parametrize(
    ("exponent", "magnitude"), [(0, 1e30), (1, 1e3), (250, 1e-3), (250, 1e-30)]
)
def test_mxfp4_weights_keep_their_range(driver, exponent, magnitude):
    blocks = random_blocks("mxfp4", 128, 256)
    blocks[..., 0] = exponent
    weight = Weight.of("mxfp4", blocks.flatten(1))
    for tokens in (1, 3):
        x = magnitude * random_tokens(tokens, weight)
        assert relative_error(driver.linear(x, weight), weight.product(x)) < 1e-2


@pytest.mark.parametrize("format", ["q4_0", "q2_k", "bf16"])
def test_nan_and_infinity_stay_in_their_token(driver, format):
    weight = random_weight(format, 37, 99)
    for dtype, poison in itertools.product(DTYPES, [math.nan, math.inf, -math.inf]):
        x = random_tokens(5, weight).to(dtype)
        expected = driver.linear(x, weight)
        x[1, 0] = x[3, -1] = poison
        expected[[1, 3]] = math.nan
        assert_same_bits(driver.linear(x, weight), expected)


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q4_k", "q6_k", "iq2_xs", "mxfp4", "bf16"])
def test_bits_depend_on_neither_threads_nor_other_tokens(driver, format):
    weight = random_weight(format, 150, 512)
    x = torch.distributions.StudentT(3.0).sample((70, 512))
    expected = driver.linear(x, weight)
    for threads in (2, 3, 7):
        assert_same_bits(driver.linear(x, weight, threads=threads), expected)
    for tokens in (slice(0, 1), slice(33, 37), slice(6, 70)):
        assert_same_bits(driver.linear(x[tokens], weight, threads=2), expected[tokens])
