"""Tiles that decode straight into NVIDIA's tensor core operands: direct.h and warpgroups.h."""

from collections.abc import Sequence

import torch

from .._formats import Format
from .bodies import MOST_SIMDGROUPS, staged_row_words
from .geometry import Tiled
from .launch import divide_up
from .profiles import Profile
from .tile_limits import staging_bytes

# The largest block.
_DEPTH = 256


def _fits(format: Format, simd_rows: int, simdgroups: int, profile: Profile) -> bool:
    """Whether two steps of every simdgroup's rows fit threadgroup memory, beside a codebook."""
    row_bytes = 16 * staged_row_words(format.row_bytes(_DEPTH))
    return 2 * simdgroups * simd_rows * row_bytes <= staging_bytes(format, profile)


def takes_fragments(formats: Sequence[Format], dtype: torch.dtype, widths: Sequence[int]) -> bool:
    return (
        dtype != torch.float32
        and all(format.block_size > 1 for format in formats)
        and all(width % _DEPTH == 0 for width in widths)
    )


def warpgroup_tile(
    tiles: Sequence[Tiled],
    formats: Sequence[Format],
    dtype: torch.dtype,
    widths: Sequence[int],
    tokens: int,
) -> Tiled | None:
    """The lowest of these that takes the tokens in the fewest tiles, if the matrices allow any."""
    if not tiles or not takes_fragments(formats, dtype, widths):
        return None
    height = divide_up(tokens, divide_up(tokens, tiles[-1].tokens))
    return next(tile for tile in tiles if height <= tile.tokens)


def fragment_tile(
    profile: Profile,
    formats: Sequence[Format],
    dtype: torch.dtype,
    widths: Sequence[int],
    tokens: int,
    rows: int,
) -> Tiled | None:
    """One tile for all these matrices, if they can take one. A launch has `rows` in all."""
    height = next((height for height in profile.fragment_tokens if tokens <= height), None)
    if height is None or not takes_fragments(formats, dtype, widths):
        return None

    def fit(simd_rows: int, simdgroups: int) -> bool:
        return all(_fits(format, simd_rows, simdgroups, profile) for format in formats)

    # More rows share each read of the tokens, but must still fill the GPU.
    is_tall = height > 8 and rows // 32 * 4 >= profile.busy_simdgroups * 3 // 4 and fit(32, 4)
    simd_rows, sharers = 32 if is_tall else 16, 1
    while (
        divide_up(rows, simd_rows) * sharers < profile.busy_simdgroups * 3 // 4
        and min(widths) >= 4 * sharers * _DEPTH
        and 2 * sharers <= MOST_SIMDGROUPS
        and fit(simd_rows, 2 * sharers)
    ):
        sharers *= 2
    # Small threadgroups divide more evenly among the cores.
    tiles = max(1, (2 if height == 8 else 4) // sharers)
    tiles = tiles if fit(simd_rows, tiles * sharers) else 1
    shape = (height, tiles * simd_rows, _DEPTH, height, simd_rows)
    return Tiled(*shape, units="fragments", sharers=sharers)
