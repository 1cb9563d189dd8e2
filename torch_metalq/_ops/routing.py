"""How a product with routed experts is launched, whether they are resident or streamed.

An *entry* is one of a token's `top_k` choices of expert. A few entries take a mat-vec each.
More are sorted into tiles of one expert each; see shaders/routing.h.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from .._formats import Format
from .._plan.bodies import fragment_tile, mat_vec_product, share_k, tiled_kernel, warpgroup_tile
from .._plan.launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, divide_up, float_param
from .._plan.problem import Matrix, Product, ProductProblem
from .._plan.profiles import PLAINEST_MAT_VEC, Geometry, MatVec, Profile, Tiled
from .._plan.registers import within_registers
from .gates import GATES

# Every buffer must be bound, so the first operand stands in for a missing bias or table.
_FIRST = 0
_SIMDGROUPS = 4
_GROUP_THREADS = 256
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


class ExpertParams(NamedTuple):
    """As in expert_params.h."""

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


@dataclass(frozen=True)
class RoutedProblem(ProductProblem):
    choices: Choices
    dtype: torch.dtype
    x_stride: int
    # How many entries share a row of x: 1, or `top_k`.
    x_entries: int
    # One, or gate_up and down.
    matrices: tuple[ExpertMatrix, ...]

    def product(self) -> tuple[Product, int]:
        matrices = tuple(Matrix(m.format, m.rows, m.width) for m in self.matrices)
        kind, choices = "moe" if len(matrices) > 1 else "grouped", self.choices
        return Product(kind, self.dtype, matrices, choices.experts, choices.top_k), choices.tokens

    def is_wide(self) -> bool:
        return all(matrix.wide for matrix in self.matrices)

    def of_one(self, sequences: int) -> Self:
        tokens = divide_up(self.choices.tokens, sequences)
        return replace(self, choices=replace(self.choices, tokens=tokens))

    def _chunk_tokens(self) -> int:
        choices, matrices = self.choices, self.matrices
        # A lone product writes straight to its result.
        values = sum(matrix.outputs for matrix in matrices) if len(matrices) > 1 else 0
        return chunk_tokens(choices.tokens, choices.top_k, values * self.dtype.itemsize)

    @property
    def tile_room(self) -> int:
        """Twice an expert's mean entries: they are not chosen evenly, and empty room is skipped."""
        return divide_up(2 * self._chunk_tokens() * self.choices.top_k, self.choices.experts)

    def _best_geometry(self, profile: Profile) -> Geometry:
        choices, tokens = self.choices, self._chunk_tokens()
        entries = tokens * choices.top_k
        if tokens > 1 and entries >= profile.sorted_entries * choices.experts:
            room, tiles = self.tile_room, profile.expert_tiles
            formats, widths = zip(*((m.format, m.width) for m in self.matrices), strict=True)
            rows = choices.experts * min(matrix.rows for matrix in self.matrices)
            work = (formats, self.dtype, widths, room)
            tall = warpgroup_tile(profile.expert_warpgroup_tiles, *work)
            if tall and room > _LOW_EXPERT_TILE:
                return tall
            staged = next((tile for tile in tiles if room <= tile.tokens), tiles[-1])
            return fragment_tile(profile, *work, rows) or staged
        geometry, matrices = profile.expert_mat_vec, self.matrices
        simdgroups = entries * divide_up(min(matrix.rows for matrix in matrices), geometry.rows)
        return share_k(geometry, simdgroups, min(matrix.width for matrix in matrices), profile)

    def geometries(self, profile: Profile) -> list[Geometry]:
        others = (profile.expert_tiles[0], profile.expert_mat_vec, PLAINEST_MAT_VEC)
        return [self._best_geometry(profile), *others]

    def chunks(
        self, profile: Profile, geometry: Geometry, ids: int, counts: int
    ) -> Iterator["Chunk"]:
        step, tokens = self._chunk_tokens(), self.choices.tokens
        for first in range(0, tokens, step):
            yield Chunk(self, profile, geometry, first, min(step, tokens - first), counts, ids)


@dataclass(frozen=True)
class Routing:
    """The launches that sort entries into tiles."""

    entries: int
    experts: int
    id_dtype: torch.dtype
    height: int

    @property
    def most_tiles(self) -> int:
        """Enough for any ids: each expert in use pads its run by less than a tile."""
        return (self.entries + min(self.experts, self.entries) * (self.height - 1)) // self.height

    def allocations(self) -> tuple[Allocation, ...]:
        """The counts, the tiles and the slots."""
        shapes = ((self.experts,), (self.most_tiles, 2), (self.most_tiles, self.height))
        return tuple(Allocation(shape, torch.int32) for shape in shapes)

    def launches(self, ids: int, counts: int, first_entry: int) -> list[Launch]:
        """`ids` and `counts` are operand numbers, and the tiles and slots follow the counts."""
        params = (self.entries, first_entry, self.experts, self.height, self.most_tiles)
        arguments = (METAL_TYPES[self.id_dtype], _SIMDGROUPS)
        operands = {"moe_count": (ids, counts), "moe_place": (ids, counts, counts + 1, counts + 2)}
        return [
            Launch(Kernel(family, arguments, _SIMDGROUPS * LANES), self.experts, buffers, params)
            for family, buffers in operands.items()
        ]


@dataclass(frozen=True)
class Chunk:
    """The tokens that are routed and multiplied together."""

    problem: RoutedProblem
    profile: Profile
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

    def params(self, matrix: ExpertMatrix, x_entries: int, x_stride: int) -> ExpertParams:
        """For a product with no bias whose x and y hold this chunk alone."""
        return ExpertParams(
            *(self.entries, self.first_entry, self.problem.choices.experts),
            *(matrix.outputs, matrix.width, x_entries, x_stride, 0, 0, matrix.stride, 0),
            *(matrix.slots or ()),
        )

    def params_from_x(self) -> ExpertParams:
        """For the first matrix, whose x holds every chunk."""
        entries, stride = self.problem.x_entries, self.problem.x_stride
        params = self.params(self.problem.matrices[0], entries, stride)
        return params._replace(x_start=self.first_entry // entries * stride)

    def product(
        self,
        matrix: ExpertMatrix,
        params: ExpertParams,
        x: int,
        weight: int,
        y: int,
        bias: int = _FIRST,
        slot_table: int = _FIRST,
    ) -> Launch:
        geometry, dtype, format = self.geometry, self.problem.dtype, matrix.format
        gate = GATES[matrix.activation] if matrix.activation else "NoGate"
        is_wave = matrix.slots is not None
        if isinstance(geometry, Tiled):
            options = f"{gate}, {str(is_wave).lower()}"
            kernel = tiled_kernel(
                "gather_qmm", format, dtype, matrix.wide, options, geometry, self.profile
            )
            groups = self.routing.most_tiles * divide_up(matrix.rows, geometry.rows)
            operands = (x, weight, bias, self.counts + 1, self.counts + 2, y, slot_table)
            return Launch(kernel, groups, operands, params)
        # Each entry is one token, whatever the geometry says.
        rows = within_registers(replace(geometry, tokens=1), [format], dtype, self.profile).rows
        geometry = replace(geometry, rows=rows)
        product = mat_vec_product(format, dtype, geometry, self.profile)
        arguments = (
            *(product, METAL_TYPES[dtype], matrix.wide),
            *(METAL_TYPES[self.problem.choices.dtype], gate, is_wave),
            *(geometry.rows, geometry.simdgroups, geometry.sharers),
        )
        kernel = Kernel("gather_qmv", arguments, geometry.threads, (format._header,))
        groups = self.entries * divide_up(matrix.rows, geometry.group_rows)
        return Launch(kernel, groups, (x, weight, bias, self.ids, y, slot_table), params)


def launch_by_thread(
    family: str,
    dtypes: tuple[torch.dtype, ...],
    threads: int,
    operands: tuple[int, ...],
    params: tuple[int, ...],
    options: tuple[bool, ...] = (),
) -> Launch:
    kernel = Kernel(family, (*(METAL_TYPES[t] for t in dtypes), *options), _GROUP_THREADS)
    return Launch(kernel, divide_up(threads, _GROUP_THREADS), operands, params)


def combine_launch(
    choices: Choices,
    dtypes: tuple[torch.dtype, torch.dtype],
    width: int,
    tokens: range,
    operands: tuple[int, int, int, int],
    residual: int | None = None,
    scale: float = 1.0,
) -> Launch:
    """`dtypes` are the results' and the weights'. The operands are as in moe_combine.metal."""
    types = (dtypes[0], choices.dtype, dtypes[1])
    params = (len(tokens), tokens.start, choices.top_k, choices.experts, width, float_param(scale))
    buffers, options = (
        (*operands, _FIRST if residual is None else residual),
        (residual is not None,),
    )
    return launch_by_thread("moe_combine", types, len(tokens) * width, buffers, params, options)
