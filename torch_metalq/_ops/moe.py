"""A layer of gated experts that are all in memory. An id out of range drops its entry."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import Allocation, Plan
from .._plan.operands import activation_rows
from .._plan.problem import Product
from .._plan.profiles import Geometry, Profile
from .checks import check_device, check_like_x
from .dense import Projection, multiply
from .examples import Data, groups_for, width_of
from .experts import (
    EXAMPLE_EXPERTS,
    IDS_OPERAND,
    X_OPERAND,
    check_expert_shapes,
    check_routed,
    check_routing_weights,
    check_stack,
    choices_of,
    entries_by_expert,
    example_ids,
    stacked_matrix,
    typical_matrices,
    typical_routing,
)
from .gates import TYPICAL_ACTIVATION, apply_gate, check_activation, gate_backward
from .grouped import grouped_linear, through_transposed_experts
from .operator import Case, Needs, Operator, Prepared, define, widened
from .routing import RoutedProblem, chunk_tokens, combine_launch


@dataclass(frozen=True)
class MoeProblem(RoutedProblem):
    """The operands are x, the ids, their weights, the packed gate_up and down, and any residual."""

    weight_dtype: torch.dtype
    # What the sum is multiplied by before it joins a residual. None if there is no residual.
    residual_scale: float | None = None

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        geometry = geometry or self.geometries(profile)[0]
        choices, (gate_up, down) = self.choices, self.matrices
        weights, gate_up_weight, down_weight = range(2, 5)
        residual, scale = (None, 1.0) if self.residual_scale is None else (5, self.residual_scale)
        y, hidden, results, counts = range(5, 9) if residual is None else range(6, 10)
        chunks = list(self.chunks(profile, geometry, IDS_OPERAND, counts))
        launches = []
        for chunk in chunks:
            from_hidden = chunk.params(down, 1, down.width)
            launches += [
                *chunk.route(),
                chunk.product(gate_up, chunk.params_from_x(), X_OPERAND, gate_up_weight, hidden),
                chunk.product(down, from_hidden, hidden, down_weight, results),
                combine_launch(
                    choices,
                    (self.dtype, self.weight_dtype),
                    down.outputs,
                    range(chunk.first_token, chunk.first_token + chunk.tokens),
                    (results, IDS_OPERAND, weights, y),
                    residual,
                    scale,
                ),
            ]
        largest = chunks[0]
        shapes = (
            (choices.tokens, down.outputs),
            (largest.entries, gate_up.outputs),
            (largest.entries, down.outputs),
        )
        floats = (Allocation(shape, self.dtype) for shape in shapes)
        return Plan((*floats, *largest.route_allocations()), tuple(launches))


class GatedExperts(NamedTuple):
    """Packed `[E, 2I, H]` and `[E, H, I]`."""

    gate_up: Tensor
    gate_up_format: str
    down: Tensor
    down_format: str
    activation: str

    def through(self, index: int, x: Tensor) -> Tensor:
        """The reference for one of them."""
        both = multiply(widened(x), [Projection(self.gate_up[index], self.gate_up_format)])
        hidden = apply_gate(both, self.activation)
        return multiply(hidden, [Projection(self.down[index], self.down_format)])


def weighted_sum(results: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """The reference for combining each token's entries, in their order."""
    terms = widened(results) * widened(weights)[..., None]
    terms.masked_fill_(((ids < 0) | (ids >= experts))[..., None], 0)
    return sum(terms.unbind(1), start=terms.new_zeros(len(ids), terms.shape[2]))


@dataclass(eq=False)
class Moe(Operator):
    """A layer of gated experts, and the weighted sum of each token's."""

    name, tuned_as, matrices = "moe", "moe", ("gate_up", "down")
    products = 2

    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: Tensor
    gate_up_format: str
    down: Tensor
    down_format: str
    activation: str = TYPICAL_ACTIVATION

    @property
    def experts(self) -> GatedExperts:
        return GatedExperts(*self.arguments[3:])

    def check(self) -> Allocation:
        x, ids, gate_up, down = self.x, self.expert_ids, self.gate_up, self.down
        _, hidden = check_stack(gate_up, "gate_up", self.gate_up_format)
        _, inner = check_stack(down, "down", self.down_format)
        check_device(down, "down", gate_up)
        check_expert_shapes((*gate_up.shape[:2], hidden), (*down.shape[:2], inner))
        check_routed(x, ids, gate_up)
        if x.shape != (ids.shape[0], hidden):
            raise ValueError(
                f"x must have shape [{ids.shape[0]}, {hidden}], to match expert_ids and gate_up; "
                f"got {list(x.shape)}"
            )
        check_device(self.expert_weights, "expert_weights", gate_up)
        check_routing_weights(self.expert_weights, ids)
        check_activation(self.activation)
        return Allocation(x.shape, x.dtype)

    def reference(self) -> Tensor:
        if self.expert_ids.numel() == 0:
            return self.x.new_zeros(self.x.shape)
        count, hidden, _ = self.down.shape
        # As streaming cuts a prompt, since a matmul's bits depend on how many rows it has.
        entry_bytes = (self.gate_up.shape[1] // 2 + hidden) * torch.float32.itemsize
        step, sums = chunk_tokens(len(self.x), self.expert_ids.shape[1], entry_bytes), []
        for x, ids, weights in zip(*(part.split(step) for part in self.arguments[:3]), strict=True):
            results = widened(x).new_empty(*ids.shape, hidden)
            for expert, token, choice in entries_by_expert(ids, count):
                results[token, choice] = self.experts.through(expert, x[token])
            sums.append(weighted_sum(results, ids, weights, count).to(x.dtype))
        return torch.cat(sums)

    def prepare(self) -> Prepared:
        return self.prepare_entries() if self.expert_ids.numel() else self.x.new_zeros(self.x.shape)

    def prepare_entries(self) -> tuple[MoeProblem, list[Tensor]]:
        """There must be some."""
        x, ids, weights = self.x, self.expert_ids, self.expert_weights
        gate_up, first = stacked_matrix(self.gate_up, self.gate_up_format, self.activation)
        down, second = stacked_matrix(self.down, self.down_format)
        rows, choices = activation_rows(x, first.wide), choices_of(ids, len(down))
        problem = MoeProblem(
            choices, x.dtype, rows.stride, choices.top_k, (first, second), weights.dtype
        )
        return problem, [rows.tensor, ids.contiguous(), weights.contiguous(), gate_up, down]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        """Computes the gate again, so that the forward pass keeps nothing of the entries' size."""
        ids, weights, found = self.expert_ids, self.expert_weights, {}
        both = grouped_linear(self.x, ids, self.gate_up, self.gate_up_format)
        unweighted = through_transposed_experts(grad, ids, self.down, self.down_format)
        if "expert_weights" in needs:
            terms = unweighted.float() * apply_gate(both.float(), self.activation)
            found["expert_weights"] = terms.sum(-1).to(weights.dtype)
        if "x" in needs:
            grad_gated = (unweighted * weights[..., None]).to(self.x.dtype)
            grads = gate_backward(grad_gated, both, self.activation)
            found["x"] = through_transposed_experts(
                grads, ids, self.gate_up, self.gate_up_format
            ).sum(1)
        return found

    @classmethod
    def example(cls, problem: RoutedProblem, geometry: Geometry) -> Self:
        data, (first, second) = Data(problem.dtype), problem.matrices
        ids = example_ids(geometry, problem.choices.dtype)
        hidden = width_of(groups_for(geometry), first.format, first.wide)
        inner = width_of(3, second.format, second.wide)
        weights = Data(
            problem.weight_dtype if isinstance(problem, MoeProblem) else problem.dtype
        ).normal(*ids.shape)
        return cls(
            *(data.normal(len(ids), hidden), ids, weights),
            *(data.packed(first.format, EXAMPLE_EXPERTS, 2 * inner, hidden), first.format.name),
            *(data.packed(second.format, EXAMPLE_EXPERTS, hidden, inner), second.format.name),
            first.activation or TYPICAL_ACTIVATION,
        )

    @classmethod
    def typical(cls, product: Product, tokens: int) -> MoeProblem:
        first, down = typical_matrices(product)
        gate_up = replace(first, outputs=first.outputs // 2, activation=TYPICAL_ACTIVATION)
        return MoeProblem(*typical_routing(product, tokens), (gate_up, down), product.dtype)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        product = cls.typical_product(format, dtype)
        yield Case("MoE few", cls.typical(product, 1), profile.expert_mat_vec)
        yield Case("MoE tiled", cls.typical(product, 512), profile.expert_tiles[-1])


@dataclass(eq=False)
class ResidualMoe(Operator):
    """`residual + scale * moe(x)`, rounded after each operation."""

    name, matrices, products = "_residual_moe", Moe.matrices, Moe.products
    # Its products are the kernels that `doctor` checks for `moe`.
    in_doctor = False

    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: Tensor
    gate_up_format: str
    down: Tensor
    down_format: str
    activation: str
    residual: Tensor
    scale: float = 1.0

    @property
    def moe(self) -> Moe:
        return Moe(*self.arguments[:-2])

    def check(self) -> Allocation:
        result = self.moe.check()
        check_like_x(self.x, self.residual, "residual", result.shape)
        return result

    def reference(self) -> Tensor:
        return self.moe.reference().mul_(self.scale).add_(self.residual)

    def prepare(self) -> Prepared:
        if self.expert_ids.numel() == 0:
            return self.residual.clone(memory_format=torch.contiguous_format)
        problem, operands = self.moe.prepare_entries()
        return replace(problem, residual_scale=self.scale), [*operands, self.residual.contiguous()]

    @classmethod
    def example(cls, problem: MoeProblem, geometry: Geometry) -> Self:
        plain = Moe.example(problem, geometry)
        # Of the sum's size, so that neither hides an error in the other.
        residual = plain.reference().flip(-1)
        return cls(**vars(plain), residual=residual, scale=0.75)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        plain = Moe.typical(Moe.typical_product(format, dtype), 1)
        yield Case("MoE residual", replace(plain, residual_scale=1.0), profile.expert_mat_vec)


moe = define(Moe)
residual_moe = define(ResidualMoe)
