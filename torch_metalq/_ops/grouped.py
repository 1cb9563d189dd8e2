"""A product with each chosen expert, all in memory. An id out of range drops its entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.launch import LANES, Allocation, Plan
from .._plan.operands import activation_rows, present
from .._plan.problem import Product
from .._plan.profiles import Geometry, Profile, Tiled
from .checks import (
    check_bias,
)
from .dense import Projection, multiply, through_transposed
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
from .routing import (
    RoutedProblem,
    elementwise_launch,
)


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
                    elementwise_launch("moe_clear", dtypes, threads, (IDS_OPERAND, y), params)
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


@dataclass(eq=False)
class _ThroughTransposed(Operator):
    """`[T, k, rows]` to `[T, k, K]`. It reads the ids on the host, so it cannot be traced."""

    name, is_composite = "_through_transposed_experts", True

    grad: Tensor
    expert_ids: Tensor
    packed: Tensor
    format: str

    def check(self) -> Allocation:
        width = find_format(self.format).row_width(self.packed.shape[-1])
        return Allocation((*self.expert_ids.shape, width), self.grad.dtype)

    def reference(self) -> Tensor:
        out = self.grad.new_zeros(self.check().shape)
        for expert, token, choice in entries_by_expert(self.expert_ids, len(self.packed)):
            grad = self.grad[token, choice]
            out[token, choice] = through_transposed(grad, self.packed[expert], self.format)
        return out


grouped_linear = define(GroupedLinear)
through_transposed_experts = define(_ThroughTransposed)
