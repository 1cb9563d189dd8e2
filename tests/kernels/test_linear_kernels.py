"""The numeric contract of `linear`, on every target and through every plan."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.linear_cases import TOKEN_COUNTS, VIEWS
from tests.support.references import (
    assert_linear_is_right,
    bits,
    bound,
    exact_linear,
    ggml_decode,
    long_width,
    random_weight,
    relative_error,
    width_of,
)
from tests.support.targets import (
    CPU_TARGETS,
    DTYPES,
    SHADER_TARGETS,
    TARGETS,
    linear_plans,
    parametrize,
    sample,
)

FORMATS = list(mq.FORMATS)
NARROW_FORMATS = ["q4_0", "q8_0", "bf16"]

FORCED = [
    *((target, *case) for target in SHADER_TARGETS for case in linear_plans(target.profile)),
    *((target, None, *case) for target in CPU_TARGETS for case in sample(FORMATS, DTYPES)),
]
on_every_plan = parametrize("target, geometry, format, dtype", FORCED)
on_every_path = parametrize(
    "target, tokens, format",
    [(target, *case) for target in TARGETS for case in sample(TOKEN_COUNTS, NARROW_FORMATS)],
)


@on_every_plan
def test_each_plan_across_tile_edges_and_a_long_k(target, geometry, format, dtype):
    tokens = geometry.tokens + 1 if geometry else 37
    rows = max(61, geometry.rows + 3) if geometry else 61
    width = long_width(geometry, format)
    x, bias = torch.randn(tokens, width).to(dtype), torch.randn(rows).to(dtype)
    packed = random_weight(rows, width, format)

    y = assert_linear_is_right(target, x, packed, format, bias, geometry)
    assert torch.equal(bits(y), bits(target.linear(x, packed, format, bias, geometry)))


@on_every_plan
@settings(max_examples=6)
@given(
    tokens=st.integers(1, 40),
    rows=st.integers(1, 70),
    groups=st.integers(1, 9),
    padding=st.sampled_from([0, 8, 40]),
    has_bias=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_each_plan_on_ragged_shapes(
    target, geometry, format, dtype, tokens, rows, groups, padding, has_bias, seed
):
    torch.manual_seed(seed)
    width = width_of(groups, format)
    packed = random_weight(rows, width, format)
    # Leaning toward the weights, because a lone sum that cancels has no bounded relative error.
    lean = F.normalize(ggml_decode(packed, format)[0], dim=0) * 8
    x = torch.zeros(tokens, width + padding, dtype=dtype)[:, :width]
    x.copy_(torch.randn(tokens, width) + lean)
    bias = (0.1 * torch.randn(rows)).to(dtype) if has_bias else None
    assert_linear_is_right(target, x, packed, format, bias, geometry)


@parametrize("target", TARGETS)
@parametrize("format, dtype, tokens", sample(["f16", "bf16"], DTYPES, TOKEN_COUNTS))
def test_unquantised_rows_of_any_width(target, format, dtype, tokens):
    for width in (1, 7, 33, 100, 1000):
        x = torch.randn(tokens, width).to(dtype)
        assert_linear_is_right(target, x, random_weight(21, width, format), format)


@on_every_path
def test_awkward_sizes(target, tokens, format):
    for rows, width in [(61, 96), (1023, 96), (40, 576), (24, 896), (16, 2688)]:
        x = torch.randn(tokens, width)
        assert_linear_is_right(target, x, random_weight(rows, width, format), format)


@parametrize("target", TARGETS)
@parametrize("view, format", sample(VIEWS, ["q4_0", "bf16"]))
def test_views_of_x_equal_their_copies(target, view, format):
    x = VIEWS[view](torch.randn)
    packed = random_weight(61, 96, format)
    y = assert_linear_is_right(target, x, packed, format)
    if target.name != "reference":
        copy = x.clone(memory_format=torch.contiguous_format)
        assert torch.equal(y, target.linear(copy, packed, format))


@on_every_path
def test_views_of_the_weight_and_bias(target, tokens, format):
    x, packed = torch.randn(tokens, 96), random_weight(42, 96, format)
    bias = torch.randn(85)[1::2]
    for offset in (1, 2):
        shifted = torch.cat([packed.new_zeros(offset), packed.flatten()])[offset:]
        assert_linear_is_right(target, x, shifted.view(42, -1), format, bias)
    assert_linear_is_right(target, x, packed[1::2], format, bias[:21])
    assert_linear_is_right(target, x, packed.T.contiguous().T, format)
    assert_linear_is_right(target, x[:, :64], packed[:, : packed.shape[1] // 3 * 2], format)


@parametrize("target", TARGETS)
def test_empty_products(target):
    packed = random_weight(5, 96, "q4_0")
    assert target.linear(torch.randn(0, 96), packed, "q4_0").shape == (0, 5)
    assert target.linear(torch.randn(2, 0, 96), packed, "q4_0", torch.ones(5)).shape == (2, 0, 5)
    assert target.linear(torch.randn(2, 96), packed[:0], "q4_0").shape == (2, 0)


@on_every_path
@parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_activations_keep_their_range(target, tokens, format, dtype):
    packed, x = random_weight(61, 96, format), torch.randn(tokens, 96)
    for scale in (1e-25, 1e33):
        assert_linear_is_right(target, (x * scale).to(dtype), packed, format)
    x[-1, 37] = 1e5
    assert_linear_is_right(target, x.to(dtype), packed, format)


@on_every_path
def test_half_activations_at_both_ends_of_their_range(target, tokens, format):
    # Sums of these overflow a half long before the small scale brings them back.
    packed = mq.quantize(torch.randn(61, 96) * 1e-2, format)
    assert_linear_is_right(target, (torch.rand(tokens, 96) * 65000).half(), packed, format)
    packed = mq.quantize(torch.randn(61, 96) * 1e3, format)
    assert_linear_is_right(target, (torch.randn(tokens, 96) * 1e-6).half(), packed, format)


@parametrize("target", TARGETS)
@parametrize("tokens", TOKEN_COUNTS)
def test_bf16_weights_keep_their_range_beside_half_activations(target, tokens):
    packed = mq.quantize(torch.randn(61, 96) * 1e6, "bf16")
    assert_linear_is_right(target, (torch.randn(tokens, 96) * 1e-4).half(), packed, "bf16")


@parametrize("target", SHADER_TARGETS)
@parametrize("format", ["q4_0", "q8_0", "q6_k", "mxfp4"])
def test_an_outlier_that_meets_zeros_leaves_its_neighbours_their_bits(target, format):
    # The hazard of rounding activations to integers with a shared scale.
    weight, x = torch.randn(61, 1024), torch.randn(1, 1024).half()
    weight[:, 5], x[0, 5] = 0, 2e4
    assert_linear_is_right(target, x, mq.quantize(weight, format), format)


@on_every_path
def test_activations_with_a_large_mean(target, tokens, format):
    # The hazard of taking the codes' offset out through the activations' sum.
    x = torch.randn(tokens, 1024) + 30
    assert_linear_is_right(target, x, random_weight(61, 1024, format), format)


@on_every_path
@parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_itself(target, tokens, format, poison):
    packed, x = random_weight(61, 96, format), torch.randn(tokens, 96)
    clean = target.linear(x, packed, format)
    for token in {0, tokens - 1}:
        spoiled = x.clone()
        spoiled[token, 95] = poison
        y = target.linear(spoiled, packed, format)
        assert (y[token].isnan() if poison != poison else ~y[token].isfinite()).all()
        others = torch.arange(tokens) != token
        assert torch.equal(y[others], clean[others])


@parametrize("target", TARGETS)
@parametrize("format", FORMATS)
def test_each_formats_one_token_product_on_hard_input(target, format):
    packed, x = random_weight(61, 1024, format), torch.randn(1, 1024)
    spike = x.index_fill(1, torch.tensor([37]), 1e5)
    for hard in (x * 1e-25, x * 1e33, x + 30, spike):
        assert_linear_is_right(target, hard, packed, format)
    assert target.linear(spike.where(spike < 1e5, torch.nan), packed, format).isnan().all()
    # Kernels read a block with the widest loads that its size allows.
    for offset in (1, 2, 4, 8):
        shifted = torch.cat([packed.new_zeros(offset), packed.flatten()])[offset:]
        assert_linear_is_right(target, x, shifted.view(61, -1), format)


@on_every_path
def test_parity_with_float16_torch(target, tokens, format):
    packed = random_weight(61, 576, format)
    x, bias = torch.randn(tokens, 576).half(), torch.randn(61).half()
    operands = (x, ggml_decode(packed, format).half(), bias)
    expected = F.linear(*(t.to(target.device) for t in operands)).cpu()
    y = target.linear(x, packed, format, bias)
    assert relative_error(y, expected.double()) <= bound(target, torch.float16, tokens)


@on_every_path
def test_rows_beyond_four_gigabytes(target, tokens, format):
    # Only the pages that hold these rows are ever touched.
    packed, x = random_weight(65, 96, format), torch.randn(tokens, 96)
    stride = 2**26 + 64
    storage = torch.empty(64 * stride + packed.shape[1], dtype=torch.uint8, device=target.device)
    spread = storage.as_strided(packed.shape, (stride, 1)).copy_(packed)
    y = target.linear(x, spread, format)
    assert torch.equal(y, target.linear(x, packed, format))
    assert relative_error(y, exact_linear(x, packed, format)) <= bound(target, x.dtype, tokens)
    assert torch.equal(target.dequantize(spread, format), ggml_decode(packed, format))
    last = target.embedding(torch.tensor([64]), spread, format)
    assert torch.equal(last, ggml_decode(packed[64:], format))


@pytest.mark.slow
@parametrize("target", TARGETS)
@parametrize("tokens", [1, 9])
def test_a_head_of_262144_rows(target, tokens):
    # The gguf package is slow over many short rows.
    packed = random_weight(512, 512 * 32, "q4_0").view(262144, -1)
    assert_linear_is_right(target, torch.randn(tokens, 32), packed, "q4_0")
