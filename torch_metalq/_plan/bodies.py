"""The two kernel bodies that every product shares, mat_vec.h and tiled.h.

This gives their template arguments, and says which tiles they can be built with.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from .._formats import CODEBOOK_NAMES, Format
from .launch import (
    GROUP_VALUES,
    LANES,
    METAL_TYPES,
    RUN_VALUES,
    Allocation,
    Kernel,
    Launch,
    divide_up,
)
from .profiles import APPLE, Geometry, MatVec, MatVecInTurn, Profile, Tiled

MOST_SIMDGROUPS = 8
# The ways to multiply a tile: each one's type, and its header.
UNITS = {
    "simdgroup": ("SimdgroupMatrices", "tiled.h"),
    "transposed": ("TransposedMatrices", "tiled.h"),
    "staged": ("StagedTensors", "metal4/staged.h"),
    "direct": ("DirectTensors", "metal4/direct.h"),
    "fragments": ("DirectFragments<{step_bytes}, {row_words}>", "nvidia/direct.h"),
    "warpgroups": (
        "WarpgroupFragments<{step_bytes}, {row_words}, {least_round}>",
        "nvidia/warpgroups.h",
    ),
}
_ON_SIMDGROUPS = ("simdgroup", "transposed")
# By a profile's primitives.
_THREADGROUP_BYTES = {"portable": 32 << 10, "nvidia": 48 << 10}
_LARGEST_CODEBOOK_BYTES = 8 << 10
# A level table, and the padding between arrays.
_SPARE_BYTES = 256
# Of a tile of NVIDIA's tensor core fragments: the largest block.
_FRAGMENT_DEPTH = 256
# Fewer would not repay the launch.
_LEAST_PREPARED_TOKENS = 3
# As in mat_vec.h: the most bytes of a record for each value, and values in a simdgroup's slices.
_RECORD_BYTES, _MOST_SLICED = 8, 128 * LANES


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


def in_turn(lone: Geometry, tokens: int, formats: Sequence[Format], profile: Profile) -> Geometry:
    """For so many tokens, each with the bits that `lone` gives one. K must be shared as there."""
    if not (tokens and profile.in_turn and isinstance(lone, MatVec) and lone.takes_tokens_singly):
        return lone
    most, format = profile.in_turn, formats[0]
    can_prepare = (
        len(set(formats)) == 1 and format.block_size > 1 and format.name not in CODEBOOK_NAMES
    )
    return replace(
        most,
        tokens=divide_up(tokens, divide_up(tokens, most.tokens)),
        rows=lone.rows if lone.rows <= profile.slim.rows else most.rows,
        simdgroups=max(most.simdgroups, lone.sharers),
        sharers=lone.sharers,
        runs=lone.runs,
        is_prepared=most.is_prepared and can_prepare and tokens >= _LEAST_PREPARED_TOKENS,
    )


def is_prepared(geometry: MatVec) -> bool:
    return isinstance(geometry, MatVecInTurn) and geometry.is_prepared


def prepare_slices(
    format: Format,
    x: Allocation,
    x_stride: int,
    norm: str,
    geometry: MatVec,
    profile: Profile,
    operands: tuple[int, int, int, int],
) -> tuple[Allocation, Launch]:
    """The records that take the place of x. `operands` are x, a weight, the norm's, and those."""
    (tokens, width), groups = x.shape, divide_up(x.shape[1], GROUP_VALUES * LANES)
    stride = divide_up(width, _MOST_SLICED) * _MOST_SLICED * _RECORD_BYTES // x.dtype.itemsize
    product = mat_vec_product(format, x.dtype, geometry, profile)
    arguments = (product, norm, METAL_TYPES[x.dtype], geometry.sharers)
    kernel = Kernel("prepare_slices", arguments, LANES, (format._header,))
    launch = Launch(kernel, tokens * groups, operands, (width, x_stride, stride, groups))
    return Allocation((tokens, stride), x.dtype), launch


def mat_vec_kernel(
    family: str, arguments: tuple[str | int, ...], geometry: MatVec, formats: Sequence[Format]
) -> Kernel:
    """`arguments` are those before the geometry's."""
    sizes = (geometry.tokens, geometry.rows, geometry.simdgroups, geometry.sharers)
    kernel = Kernel(
        family, (*arguments, *sizes), geometry.threads, tuple(f._header for f in formats)
    )
    return (
        replace(kernel, registers=geometry.registers)
        if isinstance(geometry, MatVecInTurn)
        else kernel
    )


def _decoder(format: Format, dtype: torch.dtype, profile: Profile) -> str:
    """Products with subnormal halves are 2^24 times smaller, and float32 keeps all of its range."""
    by_halves = profile.subnormal_halves and dtype != torch.float32
    return f"ByHalves<{format._decoder}>" if by_halves else format._decoder


def mat_vec_product(format: Format, dtype: torch.dtype, geometry: MatVec, profile: Profile) -> str:
    decoder = _decoder(format, dtype, profile)
    if geometry.takes_tokens_singly and format.block_size > 1:
        # Codes of a whole byte leave time to convert them, which takes fewer registers.
        has_time = format.block_bytes > format.block_size
        kind = "PreparedProduct" if is_prepared(geometry) else "CodeProduct"
        return f"{kind}<{format._decoder if has_time else decoder}>"
    return f"DecodedProduct<{decoder}, {geometry.runs}>"


def staged_row_words(step_bytes: int) -> int:
    """For nvidia/packed_stage.h: room to start at any address. An odd count spreads the banks."""
    return (step_bytes + 30) // 16 | 1


def least_round(tile: Tiled) -> int:
    """For nvidia/warpgroups.h: the values of K for which a thread holds four runs of tokens."""
    held = 4 * RUN_VALUES * tile.threads // tile.sharers // tile.tokens
    return min(tile.depth, 1 << held.bit_length() - 1)


def shared_type(format: Format, dtype: torch.dtype) -> torch.dtype:
    """Matrix units take both operands in one type, which must hold either's range."""
    return torch.float32 if dtype == torch.float16 and not format._fits_half else dtype


def emulates(profile: Profile, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and not profile.native_bfloat


def tile_element(tile: Tiled, format: Format, dtype: torch.dtype, profile: Profile) -> torch.dtype:
    """Where bfloat16 matrices are emulated, only a tile that cannot be built otherwise has them."""
    is_emulated = tile.units in _ON_SIMDGROUPS and emulates(profile, dtype)
    if is_emulated and _can_be_built(tile, torch.float32, format, profile):
        return torch.float32
    return shared_type(format, dtype)


def tile_depth(tile: Tiled, element: torch.dtype) -> int:
    """Float tiles are half as deep, so that they take the same threadgroup memory."""
    return max(GROUP_VALUES, tile.depth * 2 // element.itemsize)


def tiled_kernel(
    family: str,
    format: Format,
    dtype: torch.dtype,
    wide: bool,
    epilogue: str,
    tile: Tiled,
    profile: Profile,
) -> Kernel:
    """`epilogue` is the family's own template arguments."""
    element = tile_element(tile, format, dtype, profile)
    if tile.units == "transposed" and not can_transpose(
        format, dtype, profile.primitives == "nvidia"
    ):
        raise ValueError("NVIDIA's matrix units cannot transpose a float32 tile")
    depth = tile_depth(tile, element)
    decoder = _decoder(format, dtype, profile)
    types = (decoder, METAL_TYPES[dtype], str(wide).lower(), METAL_TYPES[element])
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


def can_transpose(format: Format, dtype: torch.dtype, on_nvidia: bool) -> bool:
    """NVIDIA's matrix units transpose only 16-bit operands."""
    return not on_nvidia or shared_type(format, dtype) != torch.float32


def transposed_tiles(profile: Profile, by_expert: bool, tokens: int) -> list[Tiled]:
    """For a gradient: the tile that suits so many tokens, and then the smallest."""
    # Metal 4's forms have no transposed one.
    source = profile if profile.tiles[0].units == "simdgroup" else APPLE
    tiles = source.expert_tiles if by_expert else source.tiles
    best = next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])
    return [replace(tile, units="transposed") for tile in (best, tiles[0])]


def staging_bytes(format: Format, profile: Profile) -> int:
    """The threadgroup memory that is left for a tile, beside the format's codebook."""
    codebook = _LARGEST_CODEBOOK_BYTES if format.name in CODEBOOK_NAMES else 0
    return _THREADGROUP_BYTES[profile.primitives] - _SPARE_BYTES - codebook


def tile_fits(tile: Tiled, format: Format, dtype: torch.dtype, profile: Profile) -> bool:
    return _can_be_built(tile, tile_element(tile, format, dtype, profile), format, profile)


def _can_be_built(tile: Tiled, element: torch.dtype, format: Format, profile: Profile) -> bool:
    """For simdgroup matrices and Metal 4's two forms. This mirrors their static_asserts."""
    depth = tile_depth(tile, element)
    staged_bytes = (tile.tokens + tile.rows) * (depth * element.itemsize + 16)
    if tile.units in _ON_SIMDGROUPS:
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


def _fragments_fit(format: Format, simd_rows: int, simdgroups: int, profile: Profile) -> bool:
    """Whether two steps of every simdgroup's rows fit threadgroup memory, beside a codebook."""
    row_bytes = 16 * staged_row_words(format.row_bytes(_FRAGMENT_DEPTH))
    return 2 * simdgroups * simd_rows * row_bytes <= staging_bytes(format, profile)


def takes_fragments(formats: Sequence[Format], dtype: torch.dtype, widths: Sequence[int]) -> bool:
    return (
        dtype != torch.float32
        and all(format.block_size > 1 for format in formats)
        and all(width % _FRAGMENT_DEPTH == 0 for width in widths)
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
        return all(_fragments_fit(format, simd_rows, simdgroups, profile) for format in formats)

    # More rows share each read of the tokens, but must still fill the GPU.
    is_lowest = height == profile.fragment_tokens[0]
    is_tall = not is_lowest and rows // 32 * 4 >= profile.busy_simdgroups * 3 // 4 and fit(32, 4)
    simd_rows, sharers = 32 if is_tall else 16, 1
    while (
        divide_up(rows, simd_rows) * sharers < profile.busy_simdgroups * 3 // 4
        and min(widths) >= 4 * sharers * _FRAGMENT_DEPTH
        and 2 * sharers <= MOST_SIMDGROUPS
        and fit(simd_rows, 2 * sharers)
    ):
        sharers *= 2
    # Small threadgroups divide more evenly among the cores.
    tiles = max(1, (2 if is_lowest else 4) // sharers)
    tiles = tiles if fit(simd_rows, tiles * sharers) else 1
    shape = (height, tiles * simd_rows, _FRAGMENT_DEPTH, height, simd_rows)
    return Tiled(*shape, units="fragments", sharers=sharers)
