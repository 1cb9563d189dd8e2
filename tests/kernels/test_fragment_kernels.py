"""NVIDIA's tiles of fragments, for one simdgroup and for Hopper's warpgroups."""

from dataclasses import replace

import pytest
import torch

import torch_metalq as mq
from tests.support.expert_cases import float_moe, random_experts, random_routing
from tests.support.fused_cases import OPS, random_case
from tests.support.nvrtc_builds import AMPERE, are_binaries, compile_linear
from tests.support.references import (
    TILED_BOUNDS,
    assert_linear_is_right,
    bits,
    random_weight,
    relative_error,
)
from tests.support.targets import SHADER_TARGETS, TEST_ALL, parametrize, plans, sample
from torch_metalq._device.nvrtc import HOPPER_CAPABILITY
from torch_metalq._plan.bodies import fragment_tile, warpgroup_tile
from torch_metalq._plan.profiles import APPLE, HOPPER, NVIDIA

FORMATS = [name for name, format in mq.FORMATS.items() if format.block_size > 1]
DTYPES = [torch.float16, torch.bfloat16]
# Tokens and rows, for which the planner chooses unlike tiles.
WORKS = [(3, 4096), (16, 14336), (32, 10**6)]
on_nvidia = pytest.mark.parametrize(
    "target", [t for t in SHADER_TARGETS if t.profile.fragment_tokens], ids=str
)
on_hopper = pytest.mark.parametrize(
    "target", [t for t in SHADER_TARGETS if t.profile is HOPPER], ids=str
)
WARPGROUP_TILES = [*HOPPER.warpgroup_tiles, *HOPPER.expert_warpgroup_tiles]
WARPGROUP_CASES = [
    case
    for case in plans(WARPGROUP_TILES, [WARPGROUP_TILES[2], WARPGROUP_TILES[-3]], DTYPES)
    if case[1] in FORMATS
]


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
    [
        ("q8_0", WORKS[0]),
        ("q4_k", WORKS[1]),
        ("iq2_s", WORKS[2]),
        ("iq4_xs", WORKS[0]),
        ("nvfp4_scaled", WORKS[0]),
    ],
)
@pytest.mark.usefixtures("needs_nvrtc")
def test_the_fullest_tiles_compile(format, work):
    assert are_binaries(compile_linear(NVIDIA, AMPERE, tile_for(format, torch.half, *work), format))


def test_a_prompt_takes_the_lowest_of_the_fewest_warpgroup_tiles():
    work = ([mq.FORMATS["q4_k"]], torch.half, [4096])
    tiles = [warpgroup_tile(HOPPER.warpgroup_tiles, *work, n) for n in (9, 64, 65, 256, 257)]
    assert [tile.tokens for tile in tiles] == [16, 64, 96, 256, 160]
    assert warpgroup_tile(NVIDIA.warpgroup_tiles, *work, 64) is None


@parametrize(
    "format, tile",
    sample(["q8_0", "q6_k", "iq2_s"], WARPGROUP_TILES)
    if TEST_ALL
    else [
        ("q8_0", WARPGROUP_TILES[2]),
        ("q6_k", WARPGROUP_TILES[4]),
        ("iq2_s", WARPGROUP_TILES[-3]),
    ],
)
@pytest.mark.usefixtures("needs_nvrtc")
def test_the_fullest_warpgroup_tiles_compile(format, tile):
    assert are_binaries(compile_linear(HOPPER, HOPPER_CAPABILITY, tile, format))


@on_nvidia
@parametrize("format, dtype, work", sample(FORMATS, DTYPES, WORKS))
def test_each_format_across_tile_edges(target, format, dtype, work):
    assert_edges_are_right(target, format, dtype, tile_for(format, dtype, *work))


@on_hopper
@parametrize("tile, format, dtype", WARPGROUP_CASES)
def test_each_format_across_warpgroup_edges(target, tile, format, dtype):
    assert_edges_are_right(target, format, dtype, tile)


@on_hopper
@parametrize("tile", [WARPGROUP_TILES[0], WARPGROUP_TILES[3]])
def test_warpgroups_split_k_unevenly_and_into_empty_shares(target, tile):
    for steps, splits in [(7, 3), (2, 4)]:
        x, packed = torch.randn(11, 256 * steps).half(), random_weight(70, 256 * steps, "q4_k")
        assert_linear_is_right(target, x, packed, "q4_k", x[0, :70], replace(tile, splits=splits))


def assert_edges_are_right(target, format, dtype, tile):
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
@parametrize("dtype, tokens", [(torch.half, 5), (torch.bfloat16, 5), (torch.half, 40)])
def test_small_and_large_weights_and_a_bad_token(target, format, dtype, tokens):
    x = torch.randn(tokens, 512).to(dtype)
    for size in (2e-4, 300):
        packed = mq.quantize(torch.randn(64, 512) * size, format)
        clean = assert_linear_is_right(target, x, packed, format)
    x[2, 7] = torch.nan
    y = target.linear(x, packed, format)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@on_nvidia
@parametrize("op, dtype, tokens", sample(OPS, DTYPES, [13, 70]))
def test_fused_products(target, op, dtype, tokens):
    x = torch.randn(tokens, 1024).to(dtype)
    random_case(op, x, ["q4_k", "q8_0", "iq3_s"], norm="plain").assert_is_right(target)


@on_nvidia
@parametrize("tokens, dtype", sample([7, 14, 30, 150], DTYPES))
def test_experts(target, tokens, dtype):
    experts = random_experts(4, 512, 256, ("q4_k", "q6_k"))
    x, (ids, weights) = torch.randn(tokens, 512).to(dtype), random_routing(tokens, 2, 4)
    ids[:, 0], ids[::5, 1] = 1, -1
    y = target.moe(x, ids, weights, experts)
    assert relative_error(y, float_moe(x, ids, weights, experts)) <= 2 * TILED_BOUNDS[dtype]
