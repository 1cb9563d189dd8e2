"""The geometries that tuning may choose from. Each one is valid for its product.

A stored profile may hold no other, so this list is also what keeps a bad one from a launch.
"""

from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from functools import cache
from itertools import product as every
from typing import NamedTuple

import torch

from .._ops.operator import problem_of
from .._plan.bodies import MOST_SIMDGROUPS, tile_fits
from .._plan.launch import LANES, divide_up
from .._plan.problem import Product
from .._plan.profiles import Geometry, MatVec, Profile, Tiled, TiledInTurn
from .._plan.registers import tile_may_spill


class TokenRange(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self))


_TOPS = (1, 2, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024)
# One geometry serves each, so kernels can change at any of their edges.
TOKEN_RANGES = tuple(TokenRange(a + 1, b) for a, b in zip((0, *_TOPS), _TOPS, strict=False))

# These two count the tokens that meet one matrix.
_MOST_MAT_VEC_TOKENS = 16
_LEAST_TILED_TOKENS = 3
_TALLEST_MAT_VEC = 8

# The least of K that is worth a simdgroup, and a threadgroup.
_LEAST_SHARE_VALUES = 512
_LEAST_SPLIT_VALUES = 256
# By a tile's tokens: its rows, and a simdgroup's tokens and rows.
_PORTABLE_TILES = {
    8: ((32, 8, 16), (64, 8, 16)),
    16: ((32, 16, 16), (64, 16, 16), (64, 16, 32)),
    32: ((32, 16, 16), (64, 16, 32), (64, 32, 16), (128, 32, 32)),
    64: ((32, 32, 16), (64, 32, 32), (128, 32, 32)),
}
_NVIDIA_TILES = {
    16: ((64, 16, 16), (128, 16, 32)),
    32: ((64, 32, 16), (128, 32, 32)),
    64: ((64, 32, 32), (128, 64, 32)),
    128: ((64, 64, 32), (128, 64, 32), (128, 64, 64)),
}
# matmul2d keeps to the two shapes for a simdgroup that its own tiles have.
_TENSOR_TILES = {
    16: ((64, 16, 32), (128, 16, 32)),
    32: ((64, 16, 32), (64, 32, 32), (128, 32, 32)),
    64: ((32, 32, 32), (64, 32, 32)),
}
_DEPTHS = {"portable": (32, 64), "nvidia": (64, 128)}


def own_geometry(product: Product, tokens: int, profile: Profile) -> Geometry:
    """The planner's choice."""
    return problem_of(product, tokens).geometries(profile)[0]


def _tokens_a_matrix(product: Product, tokens: int) -> float:
    """An expert gets room for twice the mean, since experts are not chosen evenly."""
    return min(tokens, 2 * tokens * product.top_k / product.experts) if product.experts else tokens


@cache
def _variants(profile: Profile) -> list[Profile]:
    """Under these the planner fills the GPU more, or less, or sorts experts' entries sooner."""
    busy = profile.busy_simdgroups
    counts = (busy // 4, busy // 2, 2 * busy, 4 * busy)
    return [
        *(replace(profile, busy_simdgroups=count) for count in counts),
        replace(profile, sorted_entries=0),
    ]


def _planners_choices(product: Product, tokens: TokenRange, profile: Profile) -> Iterator[Geometry]:
    least, most = tokens
    for count in dict.fromkeys((most, least, max(1, least - 1), most + 1, 2 * most + 1)):
        yield own_geometry(product, count, profile)
    yield from (own_geometry(product, most, variant) for variant in _variants(profile))


def _mat_vecs(product: Product, tokens: TokenRange, profile: Profile) -> Iterator[MatVec]:
    # Experts' mat-vecs take one entry each, whatever the tokens.
    count = 1 if product.experts else min(tokens.most, profile.mat_vec_tokens)
    usual = own_geometry(product, count, profile)
    if not isinstance(usual, MatVec):
        usual = profile.few_tokens[0]
    width = min(matrix.width for matrix in product.matrices)
    # The gate and up each have their own sharers.
    most_sharers = MOST_SIMDGROUPS // (2 if product.kind == "gated" else 1)
    most_sharers = max(1, min(most_sharers, width // _LEAST_SHARE_VALUES))

    def mat_vec(height: int, rows: int, simdgroups: int, sharers: int) -> MatVec:
        sharers = max(1, min(sharers, 1 << most_sharers.bit_length() - 1))
        simdgroups = min(max(simdgroups, sharers), MOST_SIMDGROUPS)
        return MatVec(height, rows, simdgroups, sharers, usual.runs)

    simdgroups, sharers = usual.simdgroups, usual.sharers
    if tokens.most == 1 or product.experts:
        shares = (sharers // 2, sharers, 2 * sharers) if sharers > 1 else (1, 2, 4)
        for rows, share in every((2, 4, 8), shares if tokens.most == 1 else (1, sharers)):
            yield mat_vec(1, rows, simdgroups, share)
        if tokens.most == 1:
            for rows, size in every((usual.rows, 2), (simdgroups // 2, 2 * simdgroups)):
                yield mat_vec(1, rows, size, sharers)
        return
    heights = {h for h in (tokens.most, tokens.most // 2, 4) if 1 < h <= _TALLEST_MAT_VEC}
    for height in sorted((h for h in heights if h <= tokens.most), reverse=True)[:2]:
        for rows, share in ((2, sharers), (4, sharers), (4, 2 * sharers), (8, sharers)):
            if height * rows <= LANES:
                yield mat_vec(height, rows, simdgroups, share)
        yield replace(mat_vec(height, 4, simdgroups, sharers), runs=1)


def _split(tile: Tiled, product: Product, tokens: int, busy_groups: int) -> Tiled:
    """Split K until each matrix has about this many threadgroups."""
    if product.experts:
        return tile

    def splits(rows: int, width: int) -> int:
        groups = divide_up(tokens, tile.tokens) * divide_up(rows, tile.rows)
        return max(1, min(busy_groups // groups, width // _LEAST_SPLIT_VALUES)) if rows else 1

    each = tuple(splits(rows, width) for _, rows, width in product.matrices)
    if len(set(each)) == 1:
        return replace(tile, splits=each[0])
    return TiledInTurn(**asdict(tile), each_splits=each)


def _tiles(product: Product, tokens: TokenRange, profile: Profile) -> Iterator[Tiled]:
    room = _tokens_a_matrix(product, tokens.most)
    own = profile.expert_tiles if product.experts else profile.tiles
    usual = next((tile for tile in own if room <= tile.tokens), own[-1])
    if usual.units in ("staged", "direct"):
        units, table = usual.units, _TENSOR_TILES
    else:
        units = "simdgroup"
        table = _NVIDIA_TILES if profile.primitives == "nvidia" else _PORTABLE_TILES
    # An expert's live tokens are counted in sixteens.
    heights = [height for height in table if height >= 16 or not product.experts]
    snug = next((height for height in heights if room <= height), heights[-1])
    depths = sorted(_DEPTHS[profile.primitives], key=lambda depth: depth != usual.depth)

    def fitting(tile: Tiled) -> list[Tiled]:
        """At each depth that it can have, the usual one first."""
        return [
            each
            for each in (replace(tile, depth=depth, busy_groups=0) for depth in depths)
            if all(tile_fits(each, m.format, product.dtype, profile) for m in product.matrices)
            and not tile_may_spill(each, product, profile)
        ]

    tiles = [
        tile
        for height in heights
        if height == snug or (height == snug // 2 and snug > 16)
        for rows, simd_tokens, simd_rows in table[height]
        for tile in fitting(Tiled(height, rows, 0, simd_tokens, simd_rows, units=units))[:1]
    ]
    if usual.units == units:
        tiles += fitting(usual)
    return (_split(tile, product, tokens.most, usual.busy_groups) for tile in tiles)


def _other_splits(product: Product, tokens: TokenRange, profile: Profile) -> Iterator[Tiled]:
    """Of the planner's own tile, whatever its units, if that is one that it splits."""
    usual = own_geometry(product, tokens.most, profile)
    if isinstance(usual, Tiled) and (busy := usual.busy_groups):
        sizes = {field.name: getattr(usual, field.name) for field in fields(Tiled)}
        tile = replace(Tiled(**sizes), splits=1, busy_groups=0)
        for groups in (0, busy // 2, 2 * busy, 4 * busy):
            yield _split(tile, product, tokens.most, groups)


def candidates_for(product: Product, tokens: TokenRange, profile: Profile) -> list[Geometry]:
    """The planner's choices at these and nearby token counts, then variations on its shapes."""
    found = list(_planners_choices(product, tokens, profile))
    if _tokens_a_matrix(product, tokens.least) <= _MOST_MAT_VEC_TOKENS:
        found += _mat_vecs(product, tokens, profile)
        found = [g for g in found if not isinstance(g, MatVec) or g.tokens <= tokens.most]
    else:
        found = [geometry for geometry in found if not isinstance(geometry, MatVec)]
    if _tokens_a_matrix(product, tokens.most) >= (2 if product.experts else _LEAST_TILED_TOKENS):
        found += _tiles(product, tokens, profile)
        found += _other_splits(product, tokens, profile)
    # In float32 a mat-vec has the tighter bound, and tuning must not loosen one.
    usual = own_geometry(product, tokens.least, profile)
    if product.dtype == torch.float32 and isinstance(usual, MatVec):
        found = [geometry for geometry in found if isinstance(geometry, MatVec)]
    return list(dict.fromkeys(found))
