"""How many rows a thread can take on an Apple GPU before its registers spill to memory.

The estimate is fitted to `make apple-cost`, whose `--spills` checks it. Registers have 16 bits.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from .._formats import Format
from .problem import Product
from .profiles import MatVec, Profile, Tiled

# A row's addresses, codes and scales.
_ROW_REGISTERS = {
    **{"q4_0": 20, "q4_1": 20, "q5_0": 21, "q5_1": 25, "q8_0": 20, "q2_0": 24},
    **{"q2_k": 31, "q3_k": 40, "q4_k": 27, "q5_k": 31, "q6_k": 34},
    **{"iq4_nl": 22, "iq4_xs": 28, "mxfp4": 24, "f16": 12, "bf16": 20},
    **{"iq3_xxs": 26, "iq3_s": 38, "iq2_xxs": 22, "iq2_xs": 29, "iq2_s": 26},
    **{"iq1_s": 26, "iq1_m": 30, "q1_0": 24, "nvfp4": 24, "nvfp4_scaled": 26},
}
_NORM_REGISTERS = 50
# For the addresses and sizes of whichever of Q, K and V a threadgroup serves.
_PICKING_REGISTERS = 20
# A tile that serves several matrices needs a few more than one that serves one.
_CROWDING_REGISTERS = 36
# The activations that a tile's thread can stage, and a row's registers beside 32 x 32 sums.
_MOST_STAGED, _BESIDE_MOST_SUMS = 16, 27
_FLOAT32_REGISTERS = 12
# One token holds a whole slice of its activations, but four rows fit beside any of them.
_ONE_TOKEN_REGISTERS, _ONE_TOKEN_ROWS = 74, 4
_FEW_TOKEN_REGISTERS, _TOKEN_REGISTERS = 33, 4


def within_registers(
    geometry: MatVec,
    formats: Iterable[Format],
    dtype: torch.dtype,
    profile: Profile,
    has_norm: bool = False,
    picks_a_matrix: bool = False,
) -> MatVec:
    """The same, with fewer rows where that is needed. One token's rows stay even."""
    if profile.registers is None:
        return geometry
    tokens, rows = geometry.tokens, geometry.rows
    row = max(_ROW_REGISTERS[format.name] for format in formats)
    free = profile.registers - _NORM_REGISTERS * has_norm
    free -= _FLOAT32_REGISTERS * (dtype == torch.float32)
    if tokens == 1:
        most = rows if rows * row <= free - _ONE_TOKEN_REGISTERS else _ONE_TOKEN_ROWS
    else:
        free -= _FEW_TOKEN_REGISTERS + _TOKEN_REGISTERS * tokens
        free -= _PICKING_REGISTERS * picks_a_matrix
        # Each run that is in flight has sums of its own.
        most = max(2, free // (row + 2 * tokens * geometry.runs))
    return replace(geometry, rows=min(rows, most))


def joint_tile_within_registers(tile: Tiled, formats: Iterable[Format], profile: Profile) -> Tiled:
    """The same tile on twice the threads, if each would decode two rows of a crowding format."""
    is_crowded = max(_ROW_REGISTERS[format.name] for format in formats) >= _CROWDING_REGISTERS
    if profile.registers is None or tile.units != "simdgroup" or not is_crowded:
        return tile
    is_full = tile.threads <= tile.rows and tile.simd_tokens >= 16 and tile.simd_rows >= 32
    return replace(tile, simd_rows=tile.simd_rows // 2) if is_full else tile


def tile_may_spill(tile: Tiled, product: Product, profile: Profile) -> bool:
    """Such a one is not offered to the tuner."""
    if profile.registers is None or tile.units != "simdgroup":
        return False
    row = max(_ROW_REGISTERS[matrix.format.name] for matrix in product.matrices)
    has_most_sums = tile.simd_tokens * tile.simd_rows >= 32 * 32
    if has_most_sums and (product.experts or row > _BESIDE_MOST_SUMS):
        return True
    return tile.tokens * tile.depth > _MOST_STAGED * tile.threads
