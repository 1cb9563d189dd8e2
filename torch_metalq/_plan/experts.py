"""Plans for routed experts. An *entry* is one of a token's `top_k` choices of expert."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch

from .._formats import Format
from .bodies import GATES, mat_vec_product, share_k, tiled_kernel
from .fragments import fragment_tile, warpgroup_tile
from .geometry import PLAINEST_MAT_VEC, Geometry, MatVec, Tiled
from .launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .profiles import Profile
from .routing import Routing

# Operand numbers. Every buffer must be bound, so x also stands in for a missing bias or table.
_X, _IDS = 0, 1
_ELEMENTWISE_THREADS = 256
# A long prompt goes in chunks. Every expert scans a chunk's entries, and its results are scratch.
_MOST_CHUNK_ENTRIES = 1 << 15
_MOST_SCRATCH_BYTES = 128 << 20
# Up to here an expert's tokens are too few to repay copying them for warpgroups.
_LOW_EXPERT_TILE = 16


class Slots(NamedTuple):
    """A buffer of an arena: how many matrices it holds, and the bytes from one to the next."""

    count: int  # type: ignore[assignment]
    stride: int


@dataclass(frozen=True)
class ExpertMatrix:
    format: Format
    # An entry's. With an activation there are twice as many rows: the gate's, then up's.
    outputs: int
    width: int
    stride: int
    wide: bool
    activation: str | None = None
    # None if every expert is there, in order.
    slots: Slots | None = None

    @property
    def rows(self) -> int:
        return self.outputs * (2 if self.activation else 1)


@dataclass(frozen=True)
class Choices:
    """The ids, `[tokens, top_k]`, each of which names one of `experts` or drops its entry."""

    tokens: int
    top_k: int
    experts: int
    dtype: torch.dtype


@dataclass(frozen=True)
class GroupedProblem:
    """The operands are x, the ids, the packed weight and the bias."""

    choices: Choices
    dtype: torch.dtype
    x_stride: int
    # How many entries share a row of x: 1, or `top_k`.
    x_entries: int
    matrix: ExpertMatrix
    has_bias: bool

    @property
    def matrices(self) -> tuple[ExpertMatrix, ...]:
        return (self.matrix,)


@dataclass(frozen=True)
class MoeProblem:
    """The operands are x, the ids, their weights, and the packed gate_up and down."""

    choices: Choices
    dtype: torch.dtype
    x_stride: int
    weight_dtype: torch.dtype
    gate_up: ExpertMatrix
    down: ExpertMatrix

    @property
    def matrices(self) -> tuple[ExpertMatrix, ...]:
        return (self.gate_up, self.down)


ExpertsProblem = GroupedProblem | MoeProblem


class _Routed(Protocol):
    """What chunks and geometries depend on."""

    @property
    def choices(self) -> Choices: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def matrices(self) -> tuple[ExpertMatrix, ...]: ...


class _Params(NamedTuple):
    """ExpertParams in expert_params.h."""

    entries: int
    first_entry: int
    experts: int
    outputs: int
    width: int
    x_entries: int
    x_stride: int
    x_start: int
    y_start: int
    weight_stride: int
    has_bias: int
    arena_slots: int = 0
    arena_stride: int = 0


def chunk_tokens(tokens: int, top_k: int, entry_bytes: int) -> int:
    """How many tokens go at once, if each of their entries needs this much scratch memory."""
    entries = min(_MOST_CHUNK_ENTRIES, _MOST_SCRATCH_BYTES // max(1, entry_bytes))
    return divide_up(tokens, divide_up(tokens, max(1, entries // top_k)))


def _chunk_tokens(problem: _Routed) -> int:
    choices, matrices = problem.choices, problem.matrices
    # A lone product writes straight to its result.
    values = sum(matrix.outputs for matrix in matrices) if len(matrices) > 1 else 0
    return chunk_tokens(choices.tokens, choices.top_k, values * problem.dtype.itemsize)


def choose_expert_geometry(problem: _Routed, profile: Profile) -> Geometry:
    choices, tokens = problem.choices, _chunk_tokens(problem)
    entries = tokens * choices.top_k
    if tokens > 1 and entries >= profile.sorted_entries * choices.experts:
        # Room for twice the mean, since experts are not chosen evenly and empty room is skipped.
        room, tiles = divide_up(2 * entries, choices.experts), profile.expert_tiles
        formats, widths = zip(*((m.format, m.width) for m in problem.matrices), strict=True)
        rows = choices.experts * min(matrix.rows for matrix in problem.matrices)
        work = (formats, problem.dtype, widths, room)
        tall = warpgroup_tile(profile.expert_warpgroup_tiles, *work)
        if tall and room > _LOW_EXPERT_TILE:
            return tall
        staged = next((tile for tile in tiles if room <= tile.tokens), tiles[-1])
        return fragment_tile(profile, *work, rows) or staged
    geometry, matrices = profile.expert_mat_vec, problem.matrices
    simdgroups = entries * divide_up(min(matrix.rows for matrix in matrices), geometry.rows)
    return share_k(geometry, simdgroups, min(matrix.width for matrix in matrices), profile)


def expert_geometries(problem: _Routed, profile: Profile) -> list[Geometry]:
    """The best one, then others that each do without something that it relies on."""
    others = (profile.expert_tiles[0], profile.expert_mat_vec, PLAINEST_MAT_VEC)
    return [choose_expert_geometry(problem, profile), *others]


@dataclass(frozen=True)
class _Chunk:
    problem: _Routed
    geometry: Geometry
    first_token: int
    tokens: int
    # The operand numbers of the routing's first allocation, and of the ids.
    counts: int
    ids: int

    @property
    def entries(self) -> int:
        return self.tokens * self.problem.choices.top_k

    @property
    def first_entry(self) -> int:
        return self.first_token * self.problem.choices.top_k

    @property
    def routing(self) -> Routing:
        choices = self.problem.choices
        return Routing(self.entries, choices.experts, choices.dtype, self.geometry.tokens)

    def route_allocations(self) -> tuple[Allocation, ...]:
        return self.routing.allocations() if isinstance(self.geometry, Tiled) else ()

    def route(self) -> list[Launch]:
        if isinstance(self.geometry, MatVec):
            return []
        return self.routing.launches(self.ids, self.counts, self.first_entry)

    def params(self, matrix: ExpertMatrix, x_entries: int, x_stride: int) -> _Params:
        """For a product with no bias whose x and y hold this chunk alone."""
        return _Params(
            *(self.entries, self.first_entry, self.problem.choices.experts),
            *(matrix.outputs, matrix.width, x_entries, x_stride, 0, 0, matrix.stride, 0),
            *(matrix.slots or ()),
        )

    def product(
        self,
        matrix: ExpertMatrix,
        params: _Params,
        x: int,
        weight: int,
        y: int,
        bias: int = _X,
        slot_table: int = _X,
    ) -> Launch:
        geometry, dtype, format = self.geometry, self.problem.dtype, matrix.format
        gate = GATES[matrix.activation] if matrix.activation else "NoGate"
        is_wave = matrix.slots is not None
        if isinstance(geometry, Tiled):
            options = f"{gate}, {str(is_wave).lower()}"
            kernel = tiled_kernel("gather_qmm", format, dtype, matrix.wide, options, geometry)
            groups = self.routing.most_tiles * divide_up(matrix.rows, geometry.rows)
            operands = (x, weight, bias, self.counts + 1, self.counts + 2, y, slot_table)
            return Launch(kernel, groups, operands, params)
        arguments = (
            *(mat_vec_product(format, geometry), METAL_TYPES[dtype], matrix.wide),
            *(METAL_TYPES[self.problem.choices.dtype], gate, is_wave),
            *(geometry.rows, geometry.simdgroups, geometry.sharers),
        )
        kernel = Kernel("gather_qmv", arguments, geometry.threads, (format._header,))
        groups = self.entries * divide_up(matrix.rows, geometry.group_rows)
        return Launch(kernel, groups, (x, weight, bias, self.ids, y, slot_table), params)


def chunks_of(
    problem: _Routed, geometry: Geometry, counts: int, ids: int = _IDS
) -> Iterator[_Chunk]:
    step, tokens = _chunk_tokens(problem), problem.choices.tokens
    for first in range(0, tokens, step):
        yield _Chunk(problem, geometry, first, min(step, tokens - first), counts, ids)


def _elementwise(
    family: str,
    dtypes: tuple[torch.dtype, ...],
    threads: int,
    operands: tuple[int, ...],
    params: tuple[int, ...],
) -> Launch:
    kernel = Kernel(family, tuple(METAL_TYPES[dtype] for dtype in dtypes), _ELEMENTWISE_THREADS)
    return Launch(kernel, divide_up(threads, _ELEMENTWISE_THREADS), operands, params)


def combine_launch(
    choices: Choices,
    dtypes: tuple[torch.dtype, torch.dtype],
    width: int,
    tokens: range,
    operands: tuple[int, int, int, int],
) -> Launch:
    """`dtypes` are the results' and the weights'. The operands are as in moe_combine.metal."""
    types = (dtypes[0], choices.dtype, dtypes[1])
    params = (len(tokens), tokens.start, choices.top_k, choices.experts, width)
    return _elementwise("moe_combine", types, len(tokens) * width, operands, params)


def _plan_grouped(problem: GroupedProblem, geometry: Geometry) -> Plan:
    choices, matrix = problem.choices, problem.matrix
    weight, bias, y = (2, 3, 4) if problem.has_bias else (2, _X, 3)
    chunks = list(chunks_of(problem, geometry, y + 1))
    launches = []
    for chunk in chunks:
        params = chunk.params(matrix, problem.x_entries, problem.x_stride)._replace(
            x_start=chunk.first_entry // problem.x_entries * problem.x_stride,
            y_start=chunk.first_entry * matrix.outputs,
            has_bias=int(problem.has_bias),
        )
        launches += [*chunk.route(), chunk.product(matrix, params, _X, weight, y, bias)]
        if isinstance(geometry, Tiled):
            dtypes, threads = (problem.dtype, choices.dtype), chunk.entries * LANES
            launches.append(_elementwise("moe_clear", dtypes, threads, (_IDS, y), params))
    out = Allocation((choices.tokens, choices.top_k, matrix.outputs), problem.dtype)
    return Plan((out, *chunks[0].route_allocations()), tuple(launches))


def _plan_moe(problem: MoeProblem, geometry: Geometry) -> Plan:
    choices, gate_up, down = problem.choices, problem.gate_up, problem.down
    weights, gate_up_weight, down_weight, y, hidden, results, counts = range(2, 9)
    chunks = list(chunks_of(problem, geometry, counts))
    launches = []
    for chunk in chunks:
        from_x = chunk.params(gate_up, choices.top_k, problem.x_stride)._replace(
            x_start=chunk.first_token * problem.x_stride
        )
        launches += [
            *chunk.route(),
            chunk.product(gate_up, from_x, _X, gate_up_weight, hidden),
            chunk.product(down, chunk.params(down, 1, down.width), hidden, down_weight, results),
            combine_launch(
                choices,
                (problem.dtype, problem.weight_dtype),
                down.outputs,
                range(chunk.first_token, chunk.first_token + chunk.tokens),
                (results, _IDS, weights, y),
            ),
        ]
    largest = chunks[0]
    shapes = (
        (choices.tokens, down.outputs),
        (largest.entries, gate_up.outputs),
        (largest.entries, down.outputs),
    )
    floats = (Allocation(shape, problem.dtype) for shape in shapes)
    return Plan((*floats, *largest.route_allocations()), tuple(launches))


@lru_cache(maxsize=4096)
def plan_experts(problem: ExpertsProblem, profile: Profile, geometry: Geometry | None) -> Plan:
    """The problem must have at least one entry, and one output an entry."""
    geometry = geometry or choose_expert_geometry(problem, profile)
    if isinstance(problem, MoeProblem):
        return _plan_moe(problem, geometry)
    return _plan_grouped(problem, geometry)
