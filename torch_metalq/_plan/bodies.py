"""Template arguments for the two bodies, mat_vec.h and tiled.h, that every product shares."""

from dataclasses import replace

import torch

from .._formats import Format
from .geometry import MatVec, Tiled
from .launch import GROUP_VALUES, LANES, METAL_TYPES, RUN_VALUES, Kernel
from .profiles import Profile

# The activations that shaders/gate.h fuses.
GATES = {"silu": "SiluGate", "gelu": "GeluGate", "gelu_tanh": "GeluTanhGate"}
MOST_SIMDGROUPS = 8
# The ways to multiply a tile: each one's type, and its header.
UNITS = {
    "simdgroup": ("SimdgroupMatrices", "tiled.h"),
    "staged": ("StagedTensors", "metal4/staged.h"),
    "direct": ("DirectTensors", "metal4/direct.h"),
    "fragments": ("DirectFragments<{step_bytes}, {row_words}>", "nvidia/direct.h"),
    "warpgroups": (
        "WarpgroupFragments<{step_bytes}, {row_words}, {least_round}>",
        "nvidia/warpgroups.h",
    ),
}


def share_k(geometry: MatVec, simdgroups: int, width: int, profile: Profile) -> MatVec:
    """Split K among simdgroups while `simdgroups` alone would leave the GPU idle."""
    sharers = 1
    while (
        sharers < MOST_SIMDGROUPS
        and simdgroups * sharers < profile.busy_simdgroups
        and width >= 2 * sharers * profile.share_values
    ):
        sharers *= 2
    if sharers == 1 and width > (profile.longest_share or width):
        sharers = 2
    return replace(geometry, sharers=sharers, simdgroups=max(geometry.simdgroups, sharers))


def mat_vec_product(format: Format, geometry: MatVec) -> str:
    if geometry.tokens == 1 and format.block_size > 1:
        return f"CodeProduct<{format._decoder}>"
    return f"DecodedProduct<{format._decoder}, {geometry.runs}>"


def staged_row_words(step_bytes: int) -> int:
    """For nvidia/packed_stage.h: room to start at any address. An odd count spreads the banks."""
    return (step_bytes + 30) // 16 | 1


def least_round(tile: Tiled) -> int:
    """For nvidia/warpgroups.h: the values of K for which a thread holds four runs of tokens."""
    held = 4 * RUN_VALUES * tile.threads // tile.sharers // tile.tokens
    return min(tile.depth, 1 << held.bit_length() - 1)


def tile_element(format: Format, dtype: torch.dtype) -> torch.dtype:
    """The matrix units take both operands in one type, which must hold either's range."""
    return torch.float32 if dtype == torch.float16 and not format._fits_half else dtype


def tile_depth(tile: Tiled, element: torch.dtype) -> int:
    """Float tiles are half as deep, so that they take the same threadgroup memory."""
    return max(GROUP_VALUES, tile.depth * 2 // element.itemsize)


def tiled_kernel(
    family: str, format: Format, dtype: torch.dtype, wide: bool, epilogue: str, tile: Tiled
) -> Kernel:
    """`epilogue` is the family's own template arguments."""
    element = tile_element(format, dtype)
    depth = tile_depth(tile, element)
    types = (format._decoder, METAL_TYPES[dtype], str(wide).lower(), METAL_TYPES[element])
    sizes = (tile.tokens, tile.rows, depth, tile.simd_tokens, tile.simd_rows, tile.sharers)
    units, header = UNITS[tile.units]
    step_bytes = depth * format.block_bytes // format.block_size
    units = units.format(
        step_bytes=step_bytes, row_words=staged_row_words(step_bytes), least_round=least_round(tile)
    )
    shape = f"TileShape<{', '.join(map(str, (*types, *sizes)))}>"
    arguments = (units, shape, METAL_TYPES[dtype], epilogue)
    # Room for a lane's sums beside the two stages; any fewer and they spill.
    sums = tile.simd_tokens * tile.simd_rows // LANES
    registers = 128 if sums < 64 else 168 if sums < 128 else 256
    if tile.units == "warpgroups":
        # It holds no stage of decoded weights.
        registers = 128 if sums <= 64 else 256
    return Kernel(family, arguments, tile.threads, (format._header,), registers, (header,))
