"""A product with each chosen expert, all in memory. An id out of range drops its entry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.bodies import can_transpose, transposed_tiles
from .._plan.launch import LANES, Allocation, Plan
from .._plan.operands import activation_rows, gradient_rows, present
from .._plan.problem import Product
from .._plan.profiles import Geometry, Profile, Tiled
from .checks import check_bias
from .dense import (
    Projection,
    TransposedLinear,
    after_decoding,
    multiply,
    reads_blocks,
    transposed_example_shape,
)
from .examples import Data, groups_for, width_of
from .experts import (
    EXAMPLE_EXPERTS,
    IDS_OPERAND,
    X_OPERAND,
    check_routed,
    check_stack,
    choices_of,
    entries_by_expert,
    example_ids,
    stacked_matrix,
    typical_matrices,
    typical_routing,
)
from .operator import Case, Needs, Operator, Prepared, define
from .routing import ExpertMatrix, RoutedProblem, launch_by_thread


@dataclass(frozen=True)
class GroupedProblem(RoutedProblem):
    """The operands are x, the ids, the packed weight and the bias."""

    has_bias: bool

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        geometry = geometry or self.geometries(profile)[0]
        choices, (matrix,) = self.choices, self.matrices
        weight, bias, y = (2, 3, 4) if self.has_bias else (2, X_OPERAND, 3)
        chunks = list(self.chunks(profile, geometry, IDS_OPERAND, y + 1))
        launches = []
        for chunk in chunks:
            params = chunk.params_from_x()._replace(
                y_start=chunk.first_entry * matrix.outputs, has_bias=int(self.has_bias)
            )
            launches += [*chunk.route(), chunk.product(matrix, params, X_OPERAND, weight, y, bias)]
            if isinstance(geometry, Tiled):
                dtypes, threads = (self.dtype, choices.dtype), chunk.entries * LANES
                launches.append(
                    launch_by_thread("moe_clear", dtypes, threads, (IDS_OPERAND, y), params)
                )
        out = Allocation((choices.tokens, choices.top_k, matrix.outputs), self.dtype)
        return Plan((out, *chunks[0].route_allocations()), tuple(launches))


@dataclass(eq=False)
class GroupedLinear(Operator):
    """Each entry times its expert's matrix: x is `[T, K]` or `[T, k, K]`, and y `[T, k, rows]`."""

    name, tuned_as, matrices = "grouped_linear", "grouped", ("packed",)
    saves, products = ("expert_ids", "packed"), 1

    x: Tensor
    expert_ids: Tensor
    packed: Tensor
    format: str
    bias: Tensor | None = None

    def check(self) -> Allocation:
        x = self.x
        _, width = check_stack(self.packed, "the packed weight", self.format)
        check_routed(x, self.expert_ids, self.packed)
        tokens, top_k = self.expert_ids.shape
        if x.shape != ((tokens, width) if x.dim() == 2 else (tokens, top_k, width)):
            raise ValueError(
                f"x must have shape [{tokens}, {width}] or [{tokens}, {top_k}, {width}], to match "
                f"expert_ids and the weight's K; got {list(x.shape)}"
            )
        check_bias(self.bias, x, self.packed)
        return Allocation((tokens, top_k, self.packed.shape[1]), x.dtype)

    def reference(self) -> Tensor:
        x, bias = self.x, self.bias
        y = x.new_zeros(*self.expert_ids.shape, self.packed.shape[1])
        for expert, token, choice in entries_by_expert(self.expert_ids, len(self.packed)):
            part = Projection(
                self.packed[expert], self.format, None if bias is None else bias[expert]
            )
            y[token, choice] = multiply(x[token] if x.dim() == 2 else x[token, choice], [part])
        return y

    def prepare(self) -> Prepared:
        x, ids = self.x, self.expert_ids
        if ids.numel() == 0 or self.packed.shape[1] == 0:
            return x.new_empty(*ids.shape, self.packed.shape[1])
        weight, matrix = stacked_matrix(self.packed, self.format)
        rows = activation_rows(x, matrix.wide)
        problem = GroupedProblem(
            *(choices_of(ids, len(self.packed)), x.dtype, rows.stride),
            *(ids.shape[1] if x.dim() == 2 else 1, (matrix,), self.bias is not None),
        )
        return problem, [rows.tensor, ids.contiguous(), weight, *present(self.bias)]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        ids, found = self.expert_ids, {}
        if "x" in needs:
            by_entry = through_transposed_experts(grad, ids, self.packed, self.format)
            found["x"] = by_entry.sum(1) if len(needs["x"]) == 2 else by_entry
        if "bias" in needs:
            chosen = ids.flatten() == torch.arange(len(self.packed), device=ids.device)[:, None]
            found["bias"] = chosen.to(grad.dtype) @ grad.flatten(0, 1)
        return found

    @classmethod
    def example(cls, problem: RoutedProblem, geometry: Geometry) -> Self:
        data, (matrix,) = Data(problem.dtype), problem.matrices
        ids, rows = example_ids(geometry, problem.choices.dtype), geometry.rows + 19
        width = width_of(groups_for(geometry), matrix.format, matrix.wide)
        packed = data.packed(matrix.format, EXAMPLE_EXPERTS, rows, width)
        x, bias = data.normal(len(ids), width), data.normal(EXAMPLE_EXPERTS, rows)
        return cls(x, ids, packed, matrix.format.name, bias)

    @classmethod
    def typical(cls, product: Product, tokens: int) -> GroupedProblem:
        return GroupedProblem(*typical_routing(product, tokens), typical_matrices(product), False)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        problem = cls.typical(cls.typical_product(format, dtype), 64)
        yield Case("grouped", problem, profile.expert_tiles[0])


@dataclass(frozen=True)
class TransposedGroupedProblem(GroupedProblem):
    """A matrix's `outputs` are its columns, and its `width` counts its rows."""

    def is_wide(self) -> bool:
        """It is never tuned."""
        return False

    def geometries(self, profile: Profile) -> list[Geometry]:
        return [*transposed_tiles(profile, True, self.tile_room)]


@dataclass(eq=False)
class TransposedGrouped(Operator):
    """`grad @ weight` by expert: from `[T, rows]` or `[T, k, rows]` to `[T, k, K]`."""

    name, matrices, products = "_transposed_grouped", ("packed",), 1
    in_doctor = has_cpu_kernel = False

    grad: Tensor
    expert_ids: Tensor
    packed: Tensor
    format: str

    def check(self) -> Allocation:
        _, width = check_stack(self.packed, "the packed weight", self.format)
        check_routed(self.grad, self.expert_ids, self.packed)
        (tokens, top_k), rows = self.expert_ids.shape, self.packed.shape[1]
        if self.grad.shape != ((tokens, rows) if self.grad.dim() == 2 else (tokens, top_k, rows)):
            raise ValueError(
                f"grad must have shape [{tokens}, {rows}] or [{tokens}, {top_k}, {rows}], "
                f"got {list(self.grad.shape)}"
            )
        return Allocation((tokens, top_k, width), self.grad.dtype)

    def each_expert(self, product: Callable[[Tensor, Tensor, str], Tensor]) -> Tensor:
        width = find_format(self.format).row_width(self.packed.shape[-1])
        out = self.grad.new_zeros(*self.expert_ids.shape, width)
        for expert, token, choice in entries_by_expert(self.expert_ids, len(self.packed)):
            grad = self.grad[token] if self.grad.dim() == 2 else self.grad[token, choice]
            out[token, choice] = product(grad, self.packed[expert], self.format)
        return out

    def reference(self) -> Tensor:
        return self.each_expert(lambda *arguments: TransposedLinear(*arguments).reference())

    def prepare(self) -> Prepared:
        grad, ids = self.grad, self.expert_ids
        if ids.numel() == 0 or grad.numel() == 0:
            return grad.new_zeros(self.check().shape)
        weight, matrix = stacked_matrix(self.packed, self.format)
        rows = gradient_rows(grad, matrix.wide)
        problem = TransposedGroupedProblem(
            *(choices_of(ids, len(self.packed)), grad.dtype, rows.stride),
            *(ids.shape[1] if grad.dim() == 2 else 1, (_transposed(matrix),), False),
        )
        return problem, [rows.tensor, ids.contiguous(), weight]

    @classmethod
    def example(cls, problem: RoutedProblem, geometry: Geometry) -> Self:
        data, (matrix,) = Data(problem.dtype), problem.matrices
        ids = example_ids(geometry, problem.choices.dtype)
        rows, width = transposed_example_shape(geometry, matrix.format, matrix.wide)
        packed = data.packed(matrix.format, EXAMPLE_EXPERTS, rows, width)
        return cls(data.normal(*ids.shape, rows), ids, packed, matrix.format.name)

    @classmethod
    def typical(cls, product: Product, tokens: int) -> TransposedGroupedProblem:
        matrix = _transposed(typical_matrices(product)[0])
        choices, dtype, *_ = typical_routing(product, tokens)
        return TransposedGroupedProblem(choices, dtype, matrix.width, 1, (matrix,), False)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        if can_transpose(format, dtype, profile.primitives == "nvidia"):
            problem = cls.typical(cls.typical_product(format, dtype), 512)
            yield Case("MoE transposed", problem, problem.geometries(profile)[0])


def _transposed(matrix: ExpertMatrix) -> ExpertMatrix:
    return replace(matrix, outputs=matrix.width, width=matrix.outputs)


@dataclass(eq=False)
class _DecodingExperts(TransposedGrouped):
    """The same where there is no kernel. It reads the ids on the host, so it cannot be traced."""

    name, is_composite = "_through_transposed_experts", True

    def reference(self) -> Tensor:
        return self.each_expert(after_decoding)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        return iter(())


def through_transposed_experts(grad: Tensor, ids: Tensor, packed: Tensor, format: str) -> Tensor:
    """An expert has few tokens, and decoding each in turn would make the host wait for a GPU."""
    product = transposed_grouped if reads_blocks(grad, format) else _decoding_experts
    return product(grad, ids, packed, format)  # type: ignore[no-any-return]


grouped_linear = define(GroupedLinear)
transposed_grouped = define(TransposedGrouped)
_decoding_experts = define(_DecodingExperts)
