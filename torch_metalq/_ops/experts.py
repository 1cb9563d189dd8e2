"""Products with routed experts that are all in memory. An id out of range drops its entry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.launch import LANES, Allocation, Plan
from .._plan.operands import activation_rows, present, weight_rows
from .._plan.problem import Product
from .._plan.profiles import Geometry, Profile, Tiled
from .checks import (
    check_bias,
    check_device,
    check_float_dtype,
    check_ids,
    check_like_x,
    check_packed,
)
from .dense import Projection, multiply, through_transposed
from .examples import CPU, Data, groups_for, width_of
from .gates import TYPICAL_ACTIVATION, apply_gate, check_activation, gate_backward
from .operator import Case, Needs, Operator, Prepared, define, widened
from .routing import (
    Choices,
    ExpertMatrix,
    RoutedProblem,
    chunk_tokens,
    combine_launch,
    elementwise_launch,
)

MOST_EXPERTS = 1024
EXAMPLE_EXPERTS = 3
_X, _IDS = 0, 1


@dataclass(frozen=True)
class GroupedProblem(RoutedProblem):
    """The operands are x, the ids, the packed weight and the bias."""

    has_bias: bool

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        geometry = geometry or self.geometries(profile)[0]
        choices, (matrix,) = self.choices, self.matrices
        weight, bias, y = (2, 3, 4) if self.has_bias else (2, _X, 3)
        chunks = list(self.chunks(profile, geometry, _IDS, y + 1))
        launches = []
        for chunk in chunks:
            params = chunk.params_from_x()._replace(
                y_start=chunk.first_entry * matrix.outputs, has_bias=int(self.has_bias)
            )
            launches += [*chunk.route(), chunk.product(matrix, params, _X, weight, y, bias)]
            if isinstance(geometry, Tiled):
                dtypes, threads = (self.dtype, choices.dtype), chunk.entries * LANES
                launches.append(elementwise_launch("moe_clear", dtypes, threads, (_IDS, y), params))
        out = Allocation((choices.tokens, choices.top_k, matrix.outputs), self.dtype)
        return Plan((out, *chunks[0].route_allocations()), tuple(launches))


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
        chunks = list(self.chunks(profile, geometry, _IDS, counts))
        launches = []
        for chunk in chunks:
            from_hidden = chunk.params(down, 1, down.width)
            launches += [
                *chunk.route(),
                chunk.product(gate_up, chunk.params_from_x(), _X, gate_up_weight, hidden),
                chunk.product(down, from_hidden, hidden, down_weight, results),
                combine_launch(
                    choices,
                    (self.dtype, self.weight_dtype),
                    down.outputs,
                    range(chunk.first_token, chunk.first_token + chunk.tokens),
                    (results, _IDS, weights, y),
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


def check_expert_count(experts: int) -> None:
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"there must be from 1 to {MOST_EXPERTS} experts, got {experts}")


def _check_stack(packed: Tensor, what: str, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 3:
        raise ValueError(
            f"{what} must have shape [experts, rows, row_bytes], got {list(packed.shape)}"
        )
    check_expert_count(packed.shape[0])
    return check_packed(packed, format_name)


def check_routed(x: Tensor, ids: Tensor, packed: Tensor) -> None:
    check_float_dtype(x.dtype, "x")
    check_device(x, "x", packed)
    check_ids(ids, "expert_ids", packed)
    if ids.dim() != 2:
        raise ValueError(f"expert_ids must have shape [tokens, k], got {list(ids.shape)}")


def check_routing_weights(weights: Tensor, ids: Tensor) -> None:
    check_float_dtype(weights.dtype, "expert_weights")
    if weights.shape != ids.shape:
        raise ValueError(
            f"expert_weights must have expert_ids' shape, {list(ids.shape)}, "
            f"got {list(weights.shape)}"
        )


def check_expert_shapes(gate_up: Sequence[int], down: Sequence[int]) -> None:
    """The shapes count values, not bytes."""
    if len(down) != 3 or tuple(gate_up) != (down[0], 2 * down[2], down[1]):
        raise ValueError(
            "gate_up must hold [E, 2I, H] values and down [E, H, I]; "
            f"got {list(gate_up)} and {list(down)}"
        )


def entries_by_expert(ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, with the row and column of every id that names it. Waits for a GPU."""
    on_host = ids.cpu()
    for expert in on_host.unique().tolist():
        if 0 <= expert < experts:
            token, choice = (on_host == expert).nonzero().to(ids.device).unbind(1)
            yield expert, token, choice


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


def choices_of(ids: Tensor, experts: int) -> Choices:
    return Choices(ids.shape[0], ids.shape[1], experts, ids.dtype)


def _matrix(
    packed: Tensor, name: str, activation: str | None = None
) -> tuple[Tensor, ExpertMatrix]:
    format = find_format(name)
    weight, width, wide = weight_rows(packed, format)
    outputs = packed.shape[1] // (2 if activation else 1)
    return weight.tensor, ExpertMatrix(format, outputs, width, weight.stride, wide, activation)


def _typical(product: Product, tokens: int) -> tuple[Choices, torch.dtype, int, int]:
    choices = Choices(tokens, product.top_k, product.experts, torch.int64)
    return choices, product.dtype, product.matrices[0].width, product.top_k


def _typical_matrices(product: Product) -> tuple[ExpertMatrix, ...]:
    return tuple(
        ExpertMatrix(format, rows, width, format.row_bytes(width), wide=True)
        for format, rows, width in product.matrices
    )


def _example_ids(geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """Expert 0 needs two tiles, expert 1 is idle, and some entries are dropped."""
    tokens, cycle = geometry.tokens + 3, [2, EXAMPLE_EXPERTS, 2, -1]
    second = torch.tensor(cycle, dtype=dtype, device=CPU).repeat(tokens)[:tokens]
    return torch.stack([torch.zeros_like(second), second], dim=1)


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
        _, width = _check_stack(self.packed, "the packed weight", self.format)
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
        weight, matrix = _matrix(self.packed, self.format)
        rows = activation_rows(x, matrix.wide)
        problem = GroupedProblem(
            *(choices_of(ids, len(self.packed)), x.dtype, rows.stride),
            *(ids.shape[1] if x.dim() == 2 else 1, (matrix,), self.bias is not None),
        )
        return problem, [rows.tensor, ids.contiguous(), weight, *present(self.bias)]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        ids, found = self.expert_ids, {}
        if "x" in needs:
            by_entry = _through_transposed(grad, ids, self.packed, self.format)
            found["x"] = by_entry.sum(1) if len(needs["x"]) == 2 else by_entry
        if "bias" in needs:
            chosen = ids.flatten() == torch.arange(len(self.packed), device=ids.device)[:, None]
            found["bias"] = chosen.to(grad.dtype) @ grad.flatten(0, 1)
        return found

    @classmethod
    def example(cls, problem: RoutedProblem, geometry: Geometry) -> Self:
        data, (matrix,) = Data(problem.dtype), problem.matrices
        ids, rows = _example_ids(geometry, problem.choices.dtype), geometry.rows + 19
        width = width_of(groups_for(geometry), matrix.format, matrix.wide)
        packed = data.packed(matrix.format, EXAMPLE_EXPERTS, rows, width)
        x, bias = data.normal(len(ids), width), data.normal(EXAMPLE_EXPERTS, rows)
        return cls(x, ids, packed, matrix.format.name, bias)

    @classmethod
    def typical(cls, product: Product, tokens: int) -> GroupedProblem:
        return GroupedProblem(*_typical(product, tokens), _typical_matrices(product), False)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        problem = cls.typical(cls.typical_product(format, dtype), 64)
        yield Case("grouped", problem, profile.expert_tiles[0])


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
        _, hidden = _check_stack(gate_up, "gate_up", self.gate_up_format)
        _, inner = _check_stack(down, "down", self.down_format)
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
        gate_up, first = _matrix(self.gate_up, self.gate_up_format, self.activation)
        down, second = _matrix(self.down, self.down_format)
        rows, choices = activation_rows(x, first.wide), choices_of(ids, len(down))
        problem = MoeProblem(
            choices, x.dtype, rows.stride, choices.top_k, (first, second), weights.dtype
        )
        return problem, [rows.tensor, ids.contiguous(), weights.contiguous(), gate_up, down]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        """Computes the gate again, so that the forward pass keeps nothing of the entries' size."""
        ids, weights, found = self.expert_ids, self.expert_weights, {}
        both = grouped_linear(self.x, ids, self.gate_up, self.gate_up_format)
        by_entry = grad[:, None].expand(-1, ids.shape[1], -1)
        unweighted = _through_transposed(by_entry, ids, self.down, self.down_format)
        if "expert_weights" in needs:
            terms = unweighted.float() * apply_gate(both.float(), self.activation)
            found["expert_weights"] = terms.sum(-1).to(weights.dtype)
        if "x" in needs:
            grad_gated = (unweighted * weights[..., None]).to(self.x.dtype)
            grads = gate_backward(grad_gated, both, self.activation)
            found["x"] = _through_transposed(grads, ids, self.gate_up, self.gate_up_format).sum(1)
        return found

    @classmethod
    def example(cls, problem: RoutedProblem, geometry: Geometry) -> Self:
        data, (first, second) = Data(problem.dtype), problem.matrices
        ids = _example_ids(geometry, problem.choices.dtype)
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
        first, down = _typical_matrices(product)
        gate_up = replace(first, outputs=first.outputs // 2, activation=TYPICAL_ACTIVATION)
        return MoeProblem(*_typical(product, tokens), (gate_up, down), product.dtype)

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


moe = define(Moe)
residual_moe = define(ResidualMoe)
grouped_linear = define(GroupedLinear)
_through_transposed = define(_ThroughTransposed)
