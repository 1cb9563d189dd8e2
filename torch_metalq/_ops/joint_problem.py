"""The launches for several matrices that multiply the same x.

One token takes one launch. More take the norm first, and then one mat-vec or one tiled product for
all the matrices. Only a prompt's gate and up are multiplied in turn.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import NamedTuple, Self

import torch

from .._plan.bodies import (
    MOST_SIMDGROUPS,
    in_turn,
    is_prepared,
    mat_vec_kernel,
    mat_vec_product,
    tiled_kernel,
)
from .._plan.launch import METAL_TYPES, Allocation, Launch, Plan, divide_up, float_param
from .._plan.operands import StridedRows
from .._plan.problem import Product, ProductProblem
from .._plan.profiles import Geometry, MatVec, Profile, Tiled, TiledInTurn
from .._plan.registers import joint_tile_within_registers, within_registers
from .gates import GATES
from .linear_problem import LinearProblem, Sink, with_fallbacks
from .norm import NormKind, NormProblem

_CROWDING_BITS = 5
# As in joint_params.h.
_MOST_PARTS = 4
# From a shape and a dtype to the number of a new operand.
_Scratch = Callable[[tuple[int, ...], torch.dtype], int]


class _Operands(NamedTuple):
    """Every buffer must be bound, so x stands in for what is missing or empty."""

    weights: tuple[int, ...]
    biases: tuple[int, ...]
    norm: int
    y: int


@dataclass(frozen=True)
class JointProblem(ProductProblem):
    """The operands are x, the weights, the biases that there are, and the norm's weight."""

    # Q, K and V, and perhaps a fourth in V's format; or, with an activation, the gate and up.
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

    def product(self) -> tuple[Product, int]:
        kind, matrices = "gated" if self.activation else "qkv", (p.matrix for p in self.parts)
        return Product(kind, self.dtype, tuple(matrices)), self.parts[0].tokens

    def is_wide(self) -> bool:
        return self.parts[0].wide

    def of_one(self, sequences: int) -> Self:
        return replace(self, parts=tuple(part.of_one(sequences) for part in self.parts))

    def _shared(self, lone: Geometry, profile: Profile) -> Geometry:
        return in_turn(lone, self.parts[0].tokens, [part.format for part in self.parts], profile)

    def _operands(self) -> _Operands:
        numbers, parts = count(1), self.parts
        weights = [next(numbers) for _ in parts]
        biases = [next(numbers) if part.has_bias else 0 for part in parts]

        def bound(operands: list[int]) -> tuple[int, ...]:
            return tuple(n if part.rows else 0 for n, part in zip(operands, parts, strict=True))

        norm = next(numbers) if self.norm else 0
        return _Operands(bound(weights), bound(biases), norm, next(numbers))

    def _is_crowded(self) -> bool:
        """Whether a norm's weights meet formats whose codes alone take most of the registers."""
        formats = (part.format for part in self.parts)
        return self.norm is not None and any(
            8 * format.block_bytes >= _CROWDING_BITS * format.block_size for format in formats
        )

    def geometries(self, profile: Profile) -> list[Geometry]:
        """A mat-vec is that of one matrix with all the rows, and a tile that of the largest."""
        parts = self.parts
        leader = max(parts, key=lambda part: (part.format.block_size > 1, part.rows))
        tile = leader.tile([part.format for part in parts], profile)
        if not leader.prefers(tile, profile):
            whole = replace(leader, rows=sum(part.rows for part in parts))
            return with_fallbacks(whole.mat_vec(profile, self._is_crowded()), profile)
        each = tuple(part.splits(tile) if part.rows else 1 for part in parts)
        return [TiledInTurn(**asdict(tile), each_splits=each), *with_fallbacks(tile, profile)[1:]]

    def _norm_launch(self, kind: NormKind, into: int) -> Launch:
        first = self.parts[0]
        rows = StridedRows((1, 1, first.tokens), (0, 0, first.x_stride), first.width)
        norm = NormProblem(first.dtype, (first.tokens, first.width), rows, first.wide, kind)
        return norm.launch((0, self._operands().norm, into), MOST_SIMDGROUPS)

    def _plan_mat_vec(self, profile: Profile, geometry: MatVec) -> Plan:
        parts, first, operands = self.parts, self.parts[0], self._operands()
        allocations, launches = [Allocation(self.out_shape, first.dtype)], []
        x, x_stride, norm = 0, first.x_stride, self.norm
        if norm and not geometry.takes_tokens_singly:
            # Inside, each token would be weighed again for every few rows, and crowd rows out.
            x, x_stride = operands.y + 1, first.width
            allocations.append(Allocation((first.tokens, first.width), first.dtype))
            launches, norm = [self._norm_launch(norm, x)], None
        formats = [part.format for part in parts]
        extras = (norm is not None, not self.activation)
        geometry = within_registers(geometry, formats, self.dtype, profile, *extras)
        kinds = [mat_vec_product(format, self.dtype, geometry, profile) for format in formats[:3]]
        absent: tuple[int, ...] = ()
        if self.activation:
            # The gate and up each have their own simdgroups.
            sharers = min(geometry.sharers, MOST_SIMDGROUPS // 2)
            geometry = replace(
                geometry, sharers=sharers, simdgroups=max(geometry.simdgroups, 2 * sharers)
            )
            family, row_tiles = "gated_qmv", divide_up(first.rows, geometry.group_rows // 2)
            kinds.append(GATES[self.activation])
        else:
            family, absent = "qkv_qmv", (0,) * (_MOST_PARTS - len(parts))
            row_tiles = sum(divide_up(part.rows, geometry.group_rows) for part in parts)
        kinds += [norm.type_name if norm else "NoNorm", METAL_TYPES[first.dtype]]
        if is_prepared(geometry):
            x, weight = operands.y + 1, max(operands.weights)
            given = (0, weight, operands.norm, x)
            records, preparing = first.preparing(kinds[-2], geometry, profile, given)
            allocations.append(records)
            launches, x_stride = [preparing], records.shape[1]
        launch = Launch(
            mat_vec_kernel(family, (*kinds, first.wide), geometry, formats),
            divide_up(first.tokens, geometry.tokens) * row_tiles,
            (x, *operands.weights, *absent, *operands.biases, *absent, operands.norm, operands.y),
            (
                first.tokens,
                first.width,
                x_stride,
                float_param(norm.eps if norm else 0),
                *self._matrices,
            ),
        )
        return Plan(tuple(allocations), (*launches, launch))

    @property
    def _matrices(self) -> list[int]:
        absent = [0, 0, 0] * (_MOST_PARTS - len(self.parts))
        return [*(number for part in self.parts for number in part.matrix_params), *absent]

    def _gated_tiles(
        self, profile: Profile, tile: Tiled, x: int, scratch: _Scratch
    ) -> list[Launch]:
        operands, stride = self._operands(), self.out_shape[-1]
        gate, finish = (
            scratch(self.out_shape, self.dtype),
            f"GateSum<{GATES[str(self.activation)]}>",
        )
        sinks = [Sink(gate, stride), Sink(operands.y, stride, finish, gate, stride)]
        each = tile.each_splits if isinstance(tile, TiledInTurn) else [tile.splits] * 2
        tiles = [replace(tile, splits=splits) for splits in each]
        floats = max(map(LinearProblem.share_floats, self.parts, tiles))
        shares, launches = scratch((floats,), torch.float32) if floats else 0, list[Launch]()
        for i, part in enumerate(self.parts):
            inputs = (x, operands.weights[i], operands.biases[i])
            launches += part.tiled_launches(profile, tiles[i], inputs, sinks[i], shares)
        return launches

    def _joint_tiles(
        self, profile: Profile, tile: Tiled, x: int, scratch: _Scratch
    ) -> list[Launch]:
        parts, operands, splits = self.parts, self._operands(), tile.splits
        whole = replace(parts[0], rows=self.out_shape[-1])
        tile = joint_tile_within_registers(tile, (part.format for part in parts), profile)
        if isinstance(tile, TiledInTurn):
            # Each count fills the GPU with one matrix, so this one fills it with all of them.
            counts = (n for n, part in zip(tile.each_splits, parts, strict=True) if part.rows)
            splits = max(1, int(1 / sum(1 / n for n in counts)))
        sink, floats = (
            Sink(operands.y, whole.rows),
            whole.share_floats(replace(tile, splits=splits)),
        )
        first = Sink(scratch((floats,), torch.float32), whole.rows) if floats else sink
        alone = [
            tiled_kernel("qmm", part.format, self.dtype, whole.wide, "", tile, profile)
            for part in parts[:3]
        ]
        out = torch.float32 if floats else self.dtype
        kinds = (kind for kernel in alone for kind in kernel.arguments[:2])
        kernel = replace(
            alone[0],
            family="qkv_qmm",
            arguments=(*kinds, METAL_TYPES[self.dtype], METAL_TYPES[out]),
            headers=tuple(part.format._header for part in parts),
        )
        row_tiles = sum(divide_up(part.rows, tile.rows) for part in parts)
        absent = (0,) * (_MOST_PARTS - len(parts))
        product = Launch(
            kernel,
            divide_up(whole.tokens, tile.tokens) * row_tiles * splits,
            (x, *operands.weights, *absent, *operands.biases, *absent, first.y),
            (*whole.params(first, splits), row_tiles, *self._matrices),
        )
        return [product, whole.merge(splits, first.y, sink)] if floats else [product]

    def _plan_tiles(self, profile: Profile, tile: Tiled) -> Plan:
        first, y = self.parts[0], self._operands().y
        allocations = [Allocation(self.out_shape, self.dtype)]

        def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> int:
            allocations.append(Allocation(shape, dtype))
            return y + len(allocations) - 1

        x, launches, normed = 0, [], self
        if self.norm:
            x = scratch((first.tokens, first.width), self.dtype)
            launches.append(self._norm_launch(self.norm, x))
            normed = replace(self, parts=tuple(replace(p, x_stride=p.width) for p in self.parts))
        products = normed._gated_tiles if self.activation else normed._joint_tiles
        launches += products(profile, tile, x, scratch)
        return Plan(tuple(allocations), tuple(launches))

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        if 0 in self.out_shape:
            return Plan((Allocation(self.out_shape, self.dtype),), ())
        geometry = geometry or self.geometries(profile)[0]
        if isinstance(geometry, MatVec):
            return self._plan_mat_vec(profile, geometry)
        return self._plan_tiles(profile, geometry)
