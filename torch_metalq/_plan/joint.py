"""Plans for several matrices that multiply the same x, after a norm or none.

The operands are x, the weights, the biases that there are, and the norm's weight. A few tokens take
one launch. A prompt takes the norm and the tiled products in turn.
"""

from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate, count
from typing import NamedTuple

import torch

from .bodies import GATES, MOST_SIMDGROUPS, mat_vec_product
from .geometry import Geometry, MatVec, Tiled, TiledInTurn
from .launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param
from .linear import (
    LinearProblem,
    Sink,
    mat_vec_for,
    share_floats,
    splits_for,
    tile_for,
    tiled_launches,
    with_fallbacks,
)
from .profiles import Profile
from .rowwise import NormKind, NormProblem, StridedRows, norm_launch

_CROWDING_BITS = 5


@dataclass(frozen=True)
class JointProblem:
    # Q, K and V; or, with an activation, the gate and up.
    parts: tuple[LinearProblem, ...]
    activation: str | None
    norm: NormKind | None

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    @property
    def out_shape(self) -> tuple[int, ...]:
        first = self.parts[0]
        rows = first.rows if self.activation else sum(part.rows for part in self.parts)
        return *first.out_shape[:-1], rows


class _Operands(NamedTuple):
    """Every buffer must be bound, so x stands in for what is missing or empty."""

    weights: tuple[int, ...]
    biases: tuple[int, ...]
    norm: int
    y: int


def _operands(problem: JointProblem) -> _Operands:
    numbers, parts = count(1), problem.parts
    weights = [next(numbers) for _ in parts]
    biases = [next(numbers) if part.has_bias else 0 for part in parts]

    def bound(operands: list[int]) -> tuple[int, ...]:
        return tuple(n if part.rows else 0 for n, part in zip(operands, parts, strict=True))

    norm = next(numbers) if problem.norm else 0
    return _Operands(bound(weights), bound(biases), norm, next(numbers))


def _is_crowded(problem: JointProblem) -> bool:
    """Whether a norm's weights meet formats whose codes alone take most of the registers."""
    formats = (part.format for part in problem.parts)
    return problem.norm is not None and any(
        8 * format.block_bytes >= _CROWDING_BITS * format.block_size for format in formats
    )


def joint_geometries(problem: JointProblem, profile: Profile) -> list[Geometry]:
    """A mat-vec is that of one matrix which holds all the rows, and a tile that of the largest."""
    parts = problem.parts
    leader = max(parts, key=lambda part: (part.format.block_size > 1, part.rows))
    if leader.tokens <= profile.mat_vec_tokens:
        whole = replace(leader, rows=sum(part.rows for part in parts))
        return with_fallbacks(mat_vec_for(whole, profile, _is_crowded(problem)), profile)
    tile = tile_for(leader, [part.format for part in parts], profile)
    each = tuple(splits_for(part, tile) if part.rows else 1 for part in parts)
    return [TiledInTurn(**asdict(tile), each_splits=each), *with_fallbacks(tile, profile)[1:]]


def _plan_mat_vec(problem: JointProblem, geometry: MatVec) -> Plan:
    parts, first, operands = problem.parts, problem.parts[0], _operands(problem)
    kinds = [mat_vec_product(part.format, geometry) for part in parts]
    matrices = [number for part in parts for number in part.matrix_params]
    if problem.activation:
        # The gate and up each have their own simdgroups.
        sharers = min(geometry.sharers, MOST_SIMDGROUPS // 2)
        geometry = replace(
            geometry, sharers=sharers, simdgroups=max(geometry.simdgroups, 2 * sharers)
        )
        family, row_tiles = "gated_qmv", divide_up(first.rows, geometry.group_rows // 2)
        kinds.append(GATES[problem.activation])
        matrices += [0, 0, 0]
    else:
        family = "qkv_qmv"
        row_tiles = sum(divide_up(part.rows, geometry.group_rows) for part in parts)
    norm = problem.norm
    kinds += [norm.type_name if norm else "NoNorm", METAL_TYPES[first.dtype]]
    sizes = (geometry.tokens, geometry.rows, geometry.simdgroups, geometry.sharers)
    arguments: tuple[str | int, ...] = (*kinds, first.wide, *sizes)
    launch = Launch(
        Kernel(family, arguments, geometry.threads, tuple(part.format._header for part in parts)),
        divide_up(first.tokens, geometry.tokens) * row_tiles,
        (0, *operands.weights, *operands.biases, operands.norm, operands.y),
        (
            first.tokens,
            first.width,
            first.x_stride,
            float_param(norm.eps if norm else 0),
            *matrices,
        ),
    )
    return Plan((Allocation(problem.out_shape, first.dtype),), (launch,))


def _plan_in_turn(problem: JointProblem, tile: Tiled) -> Plan:
    parts, first, operands = problem.parts, problem.parts[0], _operands(problem)
    allocations, launches = [Allocation(problem.out_shape, first.dtype)], []

    def scratch(shape: tuple[int, ...], dtype: torch.dtype = first.dtype) -> int:
        allocations.append(Allocation(shape, dtype))
        return operands.y + len(allocations) - 1

    x, shape = 0, (first.tokens, first.width)
    if problem.norm:
        x = scratch(shape)
        rows = StridedRows((1, 1, first.tokens), (0, 0, first.x_stride), first.width)
        norm = NormProblem(first.dtype, shape, rows, first.wide, problem.norm)
        launches.append(norm_launch(norm, (0, operands.norm, x), MOST_SIMDGROUPS))
        parts = tuple(replace(part, x_stride=first.width) for part in parts)

    stride = problem.out_shape[-1]
    if problem.activation:
        gate, finish = scratch(problem.out_shape), f"GateSum<{GATES[problem.activation]}>"
        sinks = [Sink(gate, stride), Sink(operands.y, stride, 0, finish, gate, stride)]
    else:
        starts = accumulate((part.rows for part in parts[:-1]), initial=0)
        sinks = [Sink(operands.y, stride, start) for start in starts]

    each = tile.each_splits if isinstance(tile, TiledInTurn) else [tile.splits] * len(parts)
    tiles = [replace(tile, splits=splits) for splits in each]
    floats = max(map(share_floats, parts, tiles))
    shares = scratch((floats,), torch.float32) if floats else 0
    for i, part in enumerate(parts):
        if part.rows:
            inputs = (x, operands.weights[i], operands.biases[i])
            launches += tiled_launches(part, tiles[i], inputs, sinks[i], shares)
    return Plan(tuple(allocations), tuple(launches))


@lru_cache(maxsize=4096)
def plan_joint(problem: JointProblem, profile: Profile, geometry: Geometry | None) -> Plan:
    if 0 in problem.out_shape:
        return Plan((Allocation(problem.out_shape, problem.dtype),), ())
    geometry = geometry or joint_geometries(problem, profile)[0]
    if isinstance(geometry, MatVec):
        return _plan_mat_vec(problem, geometry)
    return _plan_in_turn(problem, geometry)
