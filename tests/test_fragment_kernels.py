"""NVIDIA's tiles of fragments, which serve 16-bit activations from two tokens to 32."""

import pytest
import torch

import torch_metalq as mq
from tests.expert_cases import float_moe, random_experts, random_routing
from tests.fused_cases import OPS, random_case
from tests.references import (
    TILED_BOUNDS,
    assert_linear_is_right,
    bits,
    random_weight,
    relative_error,
)
from tests.targets import SHADER_TARGETS, parametrize, sample
from tests.test_cuda_build import AMPERE, _nvrtc, are_binaries, compile_linear  # noqa: F401
from torch_metalq._plan import APPLE, NVIDIA
from torch_metalq._plan.fragments import fragment_tile

FORMATS = [name for name, format in mq.FORMATS.items() if format.block_size > 1]
DTYPES = [torch.float16, torch.bfloat16]
# Tokens and rows, for which the planner chooses unlike tiles.
WORKS = [(3, 4096), (16, 14336), (32, 10**6)]
on_nvidia = pytest.mark.parametrize(
    "target", [t for t in SHADER_TARGETS if t.profile is NVIDIA], ids=str
)


def tile_for(format, dtype, tokens, rows, width=8192, profile=NVIDIA):
    return fragment_tile(profile, [mq.FORMATS[format]], dtype, [width], tokens, rows)


def test_other_problems_keep_their_kernels():
    assert tile_for("q4_0", torch.half, 32, 64).units == "fragments"
    assert tile_for("q4_0", torch.half, 33, 64) is None
    assert tile_for("q4_0", torch.float32, 8, 64) is None
    assert tile_for("bf16", torch.half, 8, 64) is None
    assert tile_for("q4_0", torch.half, 8, 64, width=576) is None
    assert tile_for("q4_0", torch.half, 8, 64, profile=APPLE) is None


@parametrize(
    "format, work",
    [("q8_0", WORKS[0]), ("q4_k", WORKS[1]), ("iq2_s", WORKS[2]), ("iq4_xs", WORKS[0])],
)
def test_the_fullest_tiles_compile(format, work):
    assert are_binaries(compile_linear(NVIDIA, AMPERE, tile_for(format, torch.half, *work), format))


@on_nvidia
@parametrize("format, dtype, work", sample(FORMATS, DTYPES, WORKS))
def test_each_format_across_tile_edges(target, format, dtype, work):
    tile = tile_for(format, dtype, *work)
    for tokens, rows, steps in [(tile.tokens + 1, tile.rows + 3, 2 * tile.sharers + 1), (1, 1, 1)]:
        x, bias = torch.randn(tokens, 256 * steps).to(dtype), torch.full((rows,), 3.0).to(dtype)
        packed = random_weight(rows, 256 * steps, format)
        y = assert_linear_is_right(target, x, packed, format, bias if rows == 1 else None, tile)
        for offset in (1, 2, 4, 8):
            shifted = torch.cat([packed.new_zeros(offset), packed.flatten()])[offset:]
            again = target.linear(
                x, shifted.view(rows, -1), format, bias if rows == 1 else None, tile
            )
            assert torch.equal(bits(y), bits(again))


@on_nvidia
@parametrize("format", ["q4_0", "q8_0", "q2_k", "q4_k", "q5_k", "q6_k", "iq3_s", "iq4_xs"])
@parametrize("dtype", DTYPES)
def test_small_and_large_weights_and_a_bad_token(target, format, dtype):
    x = torch.randn(5, 512).to(dtype)
    for size in (2e-4, 300):
        packed = mq.quantize(torch.randn(64, 512) * size, format)
        clean = assert_linear_is_right(target, x, packed, format)
    x[2, 7] = torch.nan
    y = target.linear(x, packed, format)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@on_nvidia
@parametrize("op, dtype", sample(OPS, DTYPES))
def test_fused_products(target, op, dtype):
    x = torch.randn(13, 1024).to(dtype)
    random_case(op, x, ["q4_k", "q8_0", "iq3_s"], norm="plain").assert_is_right(target)


@on_nvidia
@parametrize("tokens, dtype", sample([7, 14, 30], DTYPES))
def test_experts(target, tokens, dtype):
    experts = random_experts(4, 512, 256, ("q4_k", "q6_k"))
    x, (ids, weights) = torch.randn(tokens, 512).to(dtype), random_routing(tokens, 2, 4)
    ids[:, 0], ids[::5, 1] = 1, -1
    y = target.moe(x, ids, weights, experts)
    assert relative_error(y, float_moe(x, ids, weights, experts)) <= 2 * TILED_BOUNDS[dtype]
