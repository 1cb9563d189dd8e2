"""Plans for `x @ weight.T + bias`. The operands are x, the packed weight and the bias."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from .._formats import Format
from .bodies import mat_vec_product, share_k, tiled_kernel
from .geometry import PLAINEST_MAT_VEC, Geometry, MatVec, Tiled
from .launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .profiles import Profile

_MERGE_THREADS = 256
# A shorter share of K would not repay the merge's launch.
_LEAST_SPLIT_VALUES = 512


@dataclass(frozen=True)
class LinearProblem:
    format: Format
    dtype: torch.dtype
    out_shape: tuple[int, ...]
    tokens: int
    rows: int
    width: int
    x_stride: int
    weight_stride: int
    has_bias: bool
    # Whether rows are whole groups that 16-byte loads can read.
    wide: bool


def _mat_vec_for(problem: LinearProblem, profile: Profile) -> MatVec:
    token_tiles = divide_up(problem.tokens, profile.few_tokens[-1].tokens)
    tile_tokens = divide_up(problem.tokens, token_tiles)
    if tile_tokens > 1:
        geometry = profile.few_tokens[tile_tokens - 2]
    elif problem.format.block_size == 1:
        return profile.unquantised
    else:
        geometry = profile.slim if problem.rows <= profile.few_rows else profile.one_token

    simdgroups = divide_up(problem.rows, geometry.rows) * token_tiles
    return share_k(geometry, simdgroups, problem.width, profile)


def _tile_for(problem: LinearProblem, profile: Profile) -> Tiled:
    tile = next((t for t in profile.tiles if problem.tokens <= t.tokens), profile.tiles[-1])
    groups = divide_up(problem.tokens, tile.tokens) * divide_up(problem.rows, tile.rows)
    splits = min(tile.busy_groups // groups, problem.width // _LEAST_SPLIT_VALUES)
    return replace(tile, splits=max(1, splits))


def choose_geometry(problem: LinearProblem, profile: Profile) -> Geometry:
    if problem.tokens <= profile.mat_vec_tokens:
        return _mat_vec_for(problem, profile)
    return _tile_for(problem, profile)


def linear_geometries(problem: LinearProblem, profile: Profile) -> list[Geometry]:
    """The best one, then others that each do without something that it relies on."""
    best = choose_geometry(problem, profile)
    if isinstance(best, Tiled):
        return [best, replace(best, splits=1), profile.few_tokens[-1], PLAINEST_MAT_VEC]
    return [best, PLAINEST_MAT_VEC, profile.tiles[0]]


def _launch(problem: LinearProblem, kernel: Kernel, groups: int, splits: int = 1) -> Launch:
    # Every buffer must be bound, so x stands in for a missing bias.
    bias, y = (2, 3) if problem.has_bias else (0, 2)
    params = (
        problem.tokens,
        problem.rows,
        problem.width,
        problem.x_stride,
        problem.weight_stride,
        int(problem.has_bias),
        splits,
    )
    return Launch(kernel, groups, (0, 1, bias, y if splits == 1 else y + 1), params)


def _plan_mat_vec(problem: LinearProblem, geometry: MatVec) -> Plan:
    format = problem.format
    arguments = (
        *(mat_vec_product(format, geometry), METAL_TYPES[problem.dtype], problem.wide),
        *(geometry.tokens, geometry.rows, geometry.simdgroups, geometry.sharers),
    )
    kernel = Kernel("qmv", arguments, geometry.threads, (format._header,))
    row_tiles = divide_up(problem.rows, geometry.group_rows)
    launch = _launch(problem, kernel, divide_up(problem.tokens, geometry.tokens) * row_tiles)
    return Plan((Allocation(problem.out_shape, problem.dtype),), (launch,))


def _plan_tiled(problem: LinearProblem, tile: Tiled) -> Plan:
    dtype = problem.dtype
    out = METAL_TYPES[dtype if tile.splits == 1 else torch.float32]
    kernel = tiled_kernel("qmm", problem.format, dtype, problem.wide, out, tile)
    groups = divide_up(problem.tokens, tile.tokens) * divide_up(problem.rows, tile.rows)
    launch = _launch(problem, kernel, groups * tile.splits, tile.splits)
    y = Allocation(problem.out_shape, dtype)
    if tile.splits == 1:
        return Plan((y,), (launch,))

    count = problem.tokens * problem.rows
    shares = launch.operands[-1]
    merge = Launch(
        Kernel("merge_splits", (METAL_TYPES[dtype],), _MERGE_THREADS),
        divide_up(count, _MERGE_THREADS),
        (shares, shares - 1),
        (count, tile.splits),
    )
    return Plan((y, Allocation((tile.splits, count), torch.float32)), (launch, merge))


@lru_cache(maxsize=4096)
def plan_linear(problem: LinearProblem, profile: Profile, geometry: Geometry | None = None) -> Plan:
    """Plan with the given geometry, or with the one that suits the problem."""
    if problem.tokens == 0 or problem.rows == 0:
        return Plan((Allocation(problem.out_shape, problem.dtype),), ())
    geometry = geometry or choose_geometry(problem, profile)
    if isinstance(geometry, MatVec):
        return _plan_mat_vec(problem, geometry)
    return _plan_tiled(problem, geometry)
