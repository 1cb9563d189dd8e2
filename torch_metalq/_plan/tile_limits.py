"""Which tiles the bodies can be built with. This mirrors their sizes and static_asserts."""

import torch

from .._formats import CODEBOOK_NAMES, Format
from .bodies import MOST_SIMDGROUPS, tile_depth, tile_element
from .geometry import Tiled
from .launch import GROUP_VALUES, LANES, RUN_VALUES
from .profiles import Profile

# By a profile's primitives.
_THREADGROUP_BYTES = {"portable": 32 << 10, "nvidia": 48 << 10}
_LARGEST_CODEBOOK_BYTES = 8 << 10
# A level table, and the padding between arrays.
_SPARE_BYTES = 256


def staging_bytes(format: Format, profile: Profile) -> int:
    """The threadgroup memory that is left for a tile, beside the format's codebook."""
    codebook = _LARGEST_CODEBOOK_BYTES if format.name in CODEBOOK_NAMES else 0
    return _THREADGROUP_BYTES[profile.primitives] - _SPARE_BYTES - codebook


def tile_fits(tile: Tiled, format: Format, dtype: torch.dtype, profile: Profile) -> bool:
    """For simdgroup matrices, and Metal 4's two forms."""
    element = tile_element(format, dtype)
    depth = tile_depth(tile, element)
    staged_bytes = (tile.tokens + tile.rows) * (depth * element.itemsize + 16)
    if tile.units == "simdgroup":
        strip_bytes = tile.threads // LANES * 8 * (tile.simd_rows + 8) * 4
        is_sound, needed = strip_bytes <= staged_bytes, staged_bytes
    else:
        is_sound, needed = depth == GROUP_VALUES, max(staged_bytes, tile.tokens * tile.rows * 4)
    row_threads = depth // (2 * RUN_VALUES)
    return (
        is_sound
        and tile.threads <= MOST_SIMDGROUPS * LANES
        and tile.rows * row_threads % tile.threads == 0
        and needed <= staging_bytes(format, profile)
    )
