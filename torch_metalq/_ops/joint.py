"""Several matrices that multiply the same x, after a norm or none: Q, K and V, or a gate and up.

One token takes one launch. More take the norm first, and then one mat-vec or one tiled product for
all the matrices. Only a prompt's gate and up are multiplied in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.bodies import (
    MOST_SIMDGROUPS,
    in_turn,
    is_prepared,
    mat_vec_kernel,
    mat_vec_product,
    tiled_kernel,
)
from .._plan.launch import METAL_TYPES, Allocation, Launch, Plan, divide_up, float_param
from .._plan.operands import StridedRows, dense
from .._plan.problem import Product, ProductProblem
from .._plan.profiles import Geometry, MatVec, MatVecInTurn, Profile, Tiled, TiledInTurn
from .._plan.registers import joint_tile_within_registers, within_registers
from .dense import (
    DenseOperator,
    LinearProblem,
    Multiply,
    Projection,
    Run,
    Sink,
    example_projection,
    example_rows,
    main_geometries,
    through_transposed,
    with_fallbacks,
)
from .examples import Data, groups_for, width_of
from .gates import ACTIVATIONS, GATES, TYPICAL_ACTIVATION, check_activation, gate_backward
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, NormProblem, RmsNorm
from .operator import Case, Needs, Prepared, define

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

    def _shared(self, lone: Geometry, profile: Profile) -> Geometry | None:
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
        sinks = [Sink(gate, stride), Sink(operands.y, stride, 0, finish, gate, stride)]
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


class _Joint(DenseOperator):
    """Each matrix `m` has the arguments `m`, `m_format` and `m_bias`. The norm's come last."""

    if TYPE_CHECKING:
        norm_weight: Tensor | None
        norm_eps: float
        norm_one_plus: bool

    @property
    def parts(self) -> Sequence[Projection]:
        named = vars(self)
        return [
            Projection(named[m], named[f"{m}_format"], named[f"{m}_bias"]) for m in self.matrices
        ]

    def _norm(self, x: Tensor) -> RmsNorm | None:
        weight = self.norm_weight
        return None if weight is None else RmsNorm(x, weight, self.norm_eps, self.norm_one_plus)

    def _check(self, rows: int) -> Allocation:
        if norm := self._norm(self.x):
            norm.check()
        return Allocation((*self.x.shape[:-1], rows), self.x.dtype)

    def _check_parts(self) -> None:
        for name, part in zip(self.matrices, self.parts, strict=True):
            try:
                part.check(self.x)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None

    def _normalized(self, x: Tensor, run: Run) -> Tensor:
        return run(norm) if (norm := self._norm(x)) else x

    def _prepare(self, activation: str | None) -> Prepared:
        problems, operands, biases = self.prepare_parts()
        if self.norm_weight is None:
            return JointProblem(problems, activation, None), operands + biases
        problem = JointProblem(problems, activation, NormKind(self.norm_eps, self.norm_one_plus))
        return problem, [*operands, *biases, dense(self.norm_weight, problems[0].wide)]

    def _through_parts(self, grads: Sequence[Tensor], needs: Needs) -> dict[str, Tensor]:
        found, terms = {}, []
        for name, (packed, format, _), grad in zip(self.matrices, self.parts, grads, strict=True):
            terms.append(through_transposed(grad, packed, format))
            if (bias := f"{name}_bias") in needs:
                found[bias] = grad.sum_to_size(needs[bias])
        found["x"] = torch.stack(terms).sum(0)
        if norm := self._norm(self.x):
            through = norm.gradient(found["x"], needs)
            found |= {"x": through["x"], "norm_weight": through["weight"]}
        return found

    @classmethod
    def example(cls, problem: JointProblem, geometry: Geometry) -> Self:
        data, parts, most = Data(problem.dtype), problem.parts, example_rows(geometry)
        width = max(width_of(groups_for(geometry), part.format, part.wide) for part in parts)
        x = 2 * data.normal(geometry.tokens + 1, width)
        named: dict[str, Any] = {"x": x, "norm_eps": EXAMPLE_EPS}
        sizes = (most, most) if problem.activation else (most, 5, 19, 7)[: len(parts)]
        for name, part, rows in zip(cls.matrices, parts, sizes, strict=True):
            projection = example_projection(data, part.format, rows if part.rows else 0, width)
            named |= zip((name, f"{name}_format", f"{name}_bias"), projection, strict=True)
        if problem.activation:
            named["activation"] = problem.activation
        if problem.norm:
            named |= {"norm_weight": data.normal(width), "norm_one_plus": problem.norm.one_plus}
        return cls(**named)

    @classmethod
    def typical(cls, product: Product, tokens: int) -> JointProblem:
        parts = tuple(LinearProblem.typical(m, product.dtype, tokens) for m in product.matrices)
        return JointProblem(parts, TYPICAL_ACTIVATION if len(parts) == 2 else None, TYPICAL_NORM)

    @classmethod
    def _case(cls, label: str, format: Format, dtype: torch.dtype, geometry: Geometry) -> Case:
        problem = cls.typical(cls.typical_product(format, dtype), geometry.tokens)
        return Case(label, problem, geometry)


class _SideBySide(_Joint):
    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        return multiply(self._normalized(x, run), self.parts)

    def prepare(self) -> Prepared:
        return self._prepare(None)


@dataclass(eq=False)
class QkvLinear(_SideBySide):
    """The three products, side by side."""

    name, tuned_as, matrices = "qkv_linear", "qkv", ("q", "k", "v")

    q: Tensor
    q_format: str
    k: Tensor
    k_format: str
    v: Tensor
    v_format: str
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        return self._check(self.q.shape[0] + self.k.shape[0] + self.v.shape[0])

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        grads = grad.split([part.packed.shape[0] for part in self.parts], dim=-1)
        return self._through_parts(grads, needs)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        geometries = main_geometries(format, profile)
        yield cls._case("QKV", format, dtype, geometries["mat-vec"])
        yield cls._case("prompt", format, dtype, geometries["split-K"])


@dataclass(eq=False)
class FourLinear(_SideBySide):
    """Four products side by side, as a gated delta net has. The last two have one format."""

    name, matrices = "_four_linear", (*QkvLinear.matrices, "w")
    # Its kernels are those that `doctor` checks for `qkv_linear`.
    in_doctor = False

    q: Tensor
    q_format: str
    k: Tensor
    k_format: str
    v: Tensor
    v_format: str
    w: Tensor
    w_format: str
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    w_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        if find_format(self.v_format) != find_format(self.w_format):
            raise ValueError(f"w must be in v's format, {self.v_format}, got {self.w_format}")
        return self._check(sum(part.packed.shape[0] for part in self.parts))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield cls._case("four", format, dtype, main_geometries(format, profile)["mat-vec"])
        # Only NVIDIA's profile asks for this, so it stands where `doctor` does not look.
        prepared = MatVecInTurn(tokens=2, rows=2, simdgroups=2, sharers=2, is_prepared=True)
        yield cls._case("prepared", find_format("q4_0"), dtype, prepared)


@dataclass(eq=False)
class GatedLinear(_Joint):
    """`activation(gate(x)) * up(x)`."""

    name, tuned_as, matrices = "gated_linear", "gated", ("gate", "up")
    products = 2

    gate: Tensor
    gate_format: str
    up: Tensor
    up_format: str
    activation: str = TYPICAL_ACTIVATION
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        if self.gate.shape[0] != self.up.shape[0]:
            raise ValueError(f"gate has {self.gate.shape[0]} rows, but up has {self.up.shape[0]}")
        check_activation(self.activation)
        return self._check(self.gate.shape[0])

    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        x, (gate, up) = self._normalized(x, run), self.parts
        return ACTIVATIONS[self.activation](multiply(x, [gate])).mul_(multiply(x, [up]))

    def prepare(self) -> Prepared:
        return self._prepare(self.activation)

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        # The forward pass kept neither product, so both are computed again.
        both = qkv_linear(
            *(self.x, self.gate, self.gate_format, self.up, self.up_format),
            *(self.up[:0], self.up_format, self.gate_bias, self.up_bias, None),
            *(self.norm_weight, self.norm_eps, self.norm_one_plus),
        )
        grads = gate_backward(grad, both, self.activation).tensor_split(2, dim=-1)
        return self._through_parts(grads, needs)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield cls._case("gated", format, dtype, main_geometries(format, profile)["few-token"])


qkv_linear = define(QkvLinear)
four_linear = define(FourLinear)
gated_linear = define(GatedLinear)
