"""Plans for `x @ weight.T + bias`. The operands are x, the weight, a residual and the bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from .._formats import Format
from .bodies import mat_vec_product, share_k, tiled_kernel
from .fragments import fragment_tile, warpgroup_tile
from .geometry import PLAINEST_MAT_VEC, Geometry, MatVec, Tiled
from .launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param
from .profiles import Profile

_MERGE_THREADS = 256
# A shorter share of K would not repay the merge's launch.
_LEAST_SPLIT_VALUES = 512
# A smaller matrix at a few tokens is done before warpgroups would have started and merged.
_LEAST_WARPGROUP_WEIGHTS = 1 << 24


class Residual(NamedTuple):
    """Rows that the product, times `scale`, is added to."""

    stride: int
    scale: float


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
    residual: Residual | None = None

    @property
    def matrix_params(self) -> tuple[int, int, int]:
        return self.rows, self.weight_stride, int(self.has_bias)


def _even_out(geometry: MatVec, problem: LinearProblem, profile: Profile, cores: int) -> MatVec:
    """With one row fewer to a simdgroup, the busiest core may have less to do."""

    def with_rows(rows: int) -> MatVec:
        simdgroups = divide_up(problem.rows, rows)
        return share_k(replace(geometry, rows=rows), simdgroups, problem.width, profile)

    def cost(choice: MatVec) -> tuple[int, int]:
        turns = divide_up(divide_up(problem.rows, choice.group_rows), cores)
        return turns * choice.group_rows, choice.sharers

    return min(with_rows(geometry.rows), with_rows(geometry.rows - 1), key=cost)


def mat_vec_for(problem: LinearProblem, profile: Profile, is_crowded: bool = False) -> MatVec:
    token_tiles = divide_up(problem.tokens, profile.few_tokens[-1].tokens)
    tile_tokens = divide_up(problem.tokens, token_tiles)
    if tile_tokens > 1:
        geometry = profile.few_tokens[tile_tokens - 2]
    elif problem.format.block_size == 1:
        return profile.unquantised
    elif problem.rows <= profile.few_rows:
        geometry = profile.slim
    elif is_crowded and profile.crowded:
        geometry = profile.crowded
        # No more of these than `busy_simdgroups` run at once, so K is shared only within that.
        profile = replace(profile, busy_simdgroups=profile.busy_simdgroups // 2 + 1)
    elif profile.cores:
        return _even_out(profile.one_token, problem, profile, profile.cores)
    else:
        geometry = profile.one_token

    simdgroups = divide_up(problem.rows, geometry.rows) * token_tiles
    return share_k(geometry, simdgroups, problem.width, profile)


def tile_for(problem: LinearProblem, formats: Sequence[Format], profile: Profile) -> Tiled:
    """One that matrices in any of these formats can take. K is not yet split."""
    work = (formats, problem.dtype, [problem.width], problem.tokens)
    low = fragment_tile(profile, *work, problem.rows)
    is_small = problem.rows * problem.width < _LEAST_WARPGROUP_WEIGHTS
    if low and (is_small or problem.tokens <= profile.fragment_tokens[0]):
        return low
    staged = next((t for t in profile.tiles if problem.tokens <= t.tokens), profile.tiles[-1])
    return warpgroup_tile(profile.warpgroup_tiles, *work) or low or staged


def splits_for(problem: LinearProblem, tile: Tiled) -> int:
    groups = divide_up(problem.tokens, tile.tokens) * divide_up(problem.rows, tile.rows)
    return max(1, min(tile.busy_groups // max(1, groups), problem.width // _LEAST_SPLIT_VALUES))


def choose_geometry(problem: LinearProblem, profile: Profile) -> Geometry:
    tile = tile_for(problem, [problem.format], profile)
    if problem.tokens > (1 if tile.units == "fragments" else profile.mat_vec_tokens):
        return replace(tile, splits=splits_for(problem, tile))
    return mat_vec_for(problem, profile)


def with_fallbacks(best: Geometry, profile: Profile) -> list[Geometry]:
    """The best one, then others that each do without something that it relies on."""
    if isinstance(best, Tiled):
        return [best, replace(best, splits=1), profile.few_tokens[-1], PLAINEST_MAT_VEC]
    return [best, PLAINEST_MAT_VEC, profile.tiles[0]]


def linear_geometries(problem: LinearProblem, profile: Profile) -> list[Geometry]:
    return with_fallbacks(choose_geometry(problem, profile), profile)


class Sink(NamedTuple):
    """Where a product's sums go, and how linear_params.h finishes them. Tensors are operands."""

    y: int
    y_stride: int
    y_start: int = 0
    finish: str = "KeepSum"
    # Every buffer must be bound, so x stands in where there is no other.
    other: int = 0
    other_stride: int = 0
    scale: float = 1.0


def _params(problem: LinearProblem, sink: Sink, splits: int = 1) -> tuple[int, ...]:
    return (
        *(problem.tokens, problem.width, problem.x_stride, *problem.matrix_params, splits),
        *(sink.y_start, sink.y_stride, sink.other_stride, float_param(sink.scale)),
    )


def _mat_vec_launch(
    problem: LinearProblem, geometry: MatVec, inputs: tuple[int, int, int], sink: Sink
) -> Launch:
    format = problem.format
    arguments = (
        *(mat_vec_product(format, geometry), sink.finish, METAL_TYPES[problem.dtype], problem.wide),
        *(geometry.tokens, geometry.rows, geometry.simdgroups, geometry.sharers),
    )
    kernel = Kernel("qmv", arguments, geometry.threads, (format._header,))
    row_tiles = divide_up(problem.rows, geometry.group_rows)
    groups = divide_up(problem.tokens, geometry.tokens) * row_tiles
    return Launch(kernel, groups, (*inputs, sink.other, sink.y), _params(problem, sink))


def tiled_launches(
    problem: LinearProblem, tile: Tiled, inputs: tuple[int, int, int], sink: Sink, shares: int
) -> tuple[Launch, ...]:
    """`inputs` are x, the weight and the bias. `shares` is scratch, for a split K."""
    dtype, is_split = problem.dtype, tile.splits > 1
    first = Sink(shares, problem.rows) if is_split else sink
    epilogue = f"{METAL_TYPES[torch.float32 if is_split else dtype]}, {first.finish}"
    product = Launch(
        tiled_kernel("qmm", problem.format, dtype, problem.wide, epilogue, tile),
        divide_up(problem.tokens, tile.tokens) * divide_up(problem.rows, tile.rows) * tile.splits,
        (*inputs, first.other, first.y),
        _params(problem, first, tile.splits),
    )
    if not is_split:
        return (product,)
    return product, Launch(
        Kernel("merge_splits", (METAL_TYPES[dtype], sink.finish), _MERGE_THREADS),
        divide_up(problem.tokens * problem.rows, _MERGE_THREADS),
        (shares, sink.other, sink.y),
        _params(problem, sink, tile.splits),
    )


def share_floats(problem: LinearProblem, tile: Tiled) -> int:
    return tile.splits * problem.tokens * problem.rows if tile.splits > 1 else 0


@lru_cache(maxsize=4096)
def plan_linear(problem: LinearProblem, profile: Profile, geometry: Geometry | None = None) -> Plan:
    """Plan with the given geometry, or with the one that suits the problem."""
    out = Allocation(problem.out_shape, problem.dtype)
    if problem.tokens == 0 or problem.rows == 0:
        return Plan((out,), ())
    geometry = geometry or choose_geometry(problem, profile)
    bias = 3 if problem.residual else 2
    inputs, y = ((0, 1, bias), bias + 1) if problem.has_bias else ((0, 1, 0), bias)
    sink = Sink(y, problem.rows)
    if problem.residual:
        sink = Sink(y, problem.rows, 0, "AddResidual", 2, *problem.residual)
    if isinstance(geometry, MatVec):
        return Plan((out,), (_mat_vec_launch(problem, geometry, inputs, sink),))
    floats = share_floats(problem, geometry)
    scratch = [Allocation((floats,), torch.float32)] if floats else []
    return Plan((out, *scratch), tiled_launches(problem, geometry, inputs, sink, y + 1))
