"""The private operators that run a layer of streamed experts, a *wave* at a time.

A wave is the experts that are in one buffer's slots. Its matrices are `[slots, rows, row_bytes]`,
and `slots`, int32 `[E]`, gives each expert's slot, or -1. It writes the rows of its experts'
entries, and no others. For any other slot the CPU raises and a GPU writes NaN. Its empty result is
there so that a call can be replayed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.launch import GROUP_VALUES, Allocation, Plan
from .._plan.operands import WIDE_LOAD_BYTES, Rows, activation_rows, present
from .._plan.problem import Problem, Product
from .._plan.profiles import Geometry, Profile
from .checks import check_device, check_float_dtype, check_layout, check_packed
from .dense import Projection, multiply
from .examples import CPU, Data
from .experts import (
    EXAMPLE_EXPERTS,
    check_expert_count,
    check_expert_shapes,
    check_routed,
    check_routing_weights,
    choices_of,
    entries_by_expert,
)
from .gates import check_activation
from .grouped import GroupedLinear
from .moe import GatedExperts, Moe, weighted_sum
from .operator import Case, Operator, Prepared, define
from .routing import Choices, ExpertMatrix, RoutedProblem, Slots, combine_launch

_OUT, _X, _IDS, _SLOTS, _FIRST_WEIGHT = range(5)
# moe_combine.metal numbers its threads in 32 bits.
_MOST_COMBINED_VALUES = 2**31 - 1
# Expert 1 is chosen but has no slot, and slot 1 is spare.
_EXAMPLE_SLOTS = (2, -1, 0)

_EntryDtype = Callable[[torch.dtype], torch.dtype]


@dataclass(frozen=True)
class WaveProblem(RoutedProblem):
    """The operands are the results, x, the ids, the slot table, each matrix, and the bias.

    It has the geometry of the resident problem, so that each entry gets the same bits.
    """

    has_bias: bool
    # The resident problem's tokens, of which these may be a chunk.
    all_tokens: int

    def _whole(self) -> Self:
        return replace(self, choices=replace(self.choices, tokens=self.all_tokens))

    def geometries(self, profile: Profile) -> list[Geometry]:
        return RoutedProblem.geometries(self._whole(), profile)

    def product(self) -> tuple[Product, int]:
        return RoutedProblem.product(self._whole())

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        geometry = geometry or self.geometries(profile)[0]
        first, last = self.matrices[0], self.matrices[-1]
        is_gated = len(self.matrices) > 1
        after_weights = _FIRST_WEIGHT + len(self.matrices)
        bias = after_weights if self.has_bias else _X
        hidden = after_weights + self.has_bias + 1
        chunks = list(self.chunks(profile, geometry, _IDS, hidden + is_gated))
        launches = []
        for chunk in chunks:
            launches += chunk.route()
            x, params = _X, chunk.params_from_x()
            if is_gated:
                launches.append(chunk.product(first, params, _X, _FIRST_WEIGHT, hidden, _X, _SLOTS))
                x, params = hidden, chunk.params(last, 1, last.width)
            params = params._replace(
                y_start=chunk.first_entry * last.outputs, has_bias=int(self.has_bias)
            )
            launches.append(chunk.product(last, params, x, after_weights - 1, _OUT, bias, _SLOTS))
        shapes = [(0,), (chunks[0].entries, first.outputs)] if is_gated else [(0,)]
        floats = (Allocation(shape, self.dtype) for shape in shapes)
        return Plan((*floats, *chunks[0].route_allocations()), tuple(launches))


@dataclass(frozen=True)
class CombineProblem(Problem):
    """The operands are the entries' results, the ids and their weights."""

    choices: Choices
    dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        choices, dtypes = self.choices, (self.dtype, self.weight_dtype)
        launch = combine_launch(choices, dtypes, self.width, range(choices.tokens), (0, 1, 2, 3))
        return Plan((Allocation((choices.tokens, self.width), self.dtype),), (launch,))


def _check_in_place(tensor: Tensor, what: str, beside: Tensor) -> None:
    check_device(tensor, what, beside)
    if not tensor.is_contiguous():
        raise ValueError(f"{what} must be contiguous")


def _check_arena(packed: Tensor, what: str, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 3 or packed.shape[0] == 0:
        raise ValueError(
            f"{what} must have shape [slots, rows, row_bytes] and at least one slot, "
            f"got {list(packed.shape)}"
        )
    if packed.stride(2) != 1:
        raise ValueError(f"the bytes of each row of {what} must be adjacent")
    return check_packed(packed, format_name)


def _arena_matrix(packed: Tensor, format: Format, activation: str | None = None) -> ExpertMatrix:
    """An arena is read in place, or not at all."""
    count, rows, row_bytes = packed.shape
    slot_stride, stride = (packed.stride(i) if packed.shape[i] > 1 else 0 for i in (0, 1))
    steps = Rows(packed, 0, math.gcd(slot_stride, stride))
    # As shaders/block.h expects.
    alignment = math.gcd(format.block_bytes, WIDE_LOAD_BYTES)
    if not steps.is_aligned(alignment):
        raise ValueError(
            f"{format.name} rows in slots must start at multiples of {alignment} bytes"
        )
    width = format.row_width(row_bytes)
    wide = format.block_size > 1 or (
        width % GROUP_VALUES == 0 and steps.is_aligned(WIDE_LOAD_BYTES)
    )
    outputs = rows // (2 if activation else 1)
    return ExpertMatrix(format, outputs, width, stride, wide, activation, Slots(count, slot_stride))


def _wave_cases(
    resident: type[Moe | GroupedLinear], format: Format, dtype: torch.dtype, profile: Profile
) -> Iterator[Case]:
    for tokens, geometry in ((1, profile.expert_mat_vec), (512, profile.expert_tiles[-1])):
        whole = resident.typical(resident.typical_product(format, dtype), tokens)
        matrices = tuple(replace(m, slots=Slots(8, m.rows * m.stride)) for m in whole.matrices)
        problem = WaveProblem(
            whole.choices, dtype, whole.x_stride, whole.x_entries, matrices, False, tokens
        )
        yield Case("wave", problem, geometry)


@dataclass(eq=False)
class _Wave(Operator):
    writes, in_doctor = ("results",), False

    results: Tensor
    x: Tensor
    expert_ids: Tensor
    slots: Tensor

    def _check(self, packed: Tensor) -> Allocation:
        check_routed(self.x, self.expert_ids, packed)
        check_layout(self.slots, "the slot table", torch.int32, (self.slots.numel(),))
        check_expert_count(self.slots.numel())
        _check_in_place(self.slots, "the slot table", packed)
        _check_in_place(self.results, "the results", packed)
        return Allocation((0,), self.x.dtype)

    def _fill(self, count: int, through: Callable[[int, int, Tensor], Tensor]) -> Tensor:
        """The reference. `through` takes an expert, its slot and its rows of x."""
        x, table = self.x, self.slots.tolist()
        for expert, slot in enumerate(table):
            if x.is_cpu and not -1 <= slot < count:
                raise IndexError(
                    f"slot {slot} of expert {expert} is out of range for a buffer of {count} slots"
                )
        for expert, token, choice in entries_by_expert(self.expert_ids, len(table)):
            if 0 <= table[expert] < count:
                rows = x[token] if x.dim() == 2 else x[token, choice]
                result = through(expert, table[expert], rows)
                self.results[token, choice] = result.to(self.results.dtype)
            elif table[expert] != -1:
                self.results[token, choice] = torch.nan
        return x.new_empty(0)

    def _prepare(
        self, matrices: tuple[ExpertMatrix, ...], rest: list[Tensor], all_tokens: int
    ) -> Prepared:
        """`rest` is the matrices' tensors, and then the bias if there is one."""
        x, ids = self.x, self.expert_ids
        rows = activation_rows(x, matrices[0].wide)
        choices, has_bias = choices_of(ids, len(self.slots)), len(rest) > len(matrices)
        entries = choices.top_k if x.dim() == 2 else 1
        problem = WaveProblem(
            choices, x.dtype, rows.stride, entries, matrices, has_bias, all_tokens
        )
        return problem, [self.results, rows.tensor, ids.contiguous(), self.slots, *rest]

    def outcome(self, result: Tensor) -> Tensor:
        return self.results

    @classmethod
    def _example(cls, resident: Moe | GroupedLinear, *rest: Any) -> Self:
        """The rows of entries that are dropped, or of another wave, must stay as they were."""
        ids, y = resident.expert_ids, resident.reference()
        ids[2, 1] = 1
        before = (Data().normal(*ids.shape, y.shape[-1]) * y.float().std()).to(y.dtype)
        slots = torch.tensor(_EXAMPLE_SLOTS, dtype=torch.int32, device=CPU)
        return cls(before, resident.x, ids, slots, *rest)


@dataclass(eq=False)
class GroupedWave(_Wave):
    """`grouped_linear`, into `[T, k, rows]`. The bias is by expert, not by slot."""

    name, matrices, products = "_grouped_wave", ("packed",), 1

    packed: Tensor
    format: str
    bias: Tensor | None

    def check(self) -> Allocation:
        x, ids = self.x, self.expert_ids
        _, width = _check_arena(self.packed, "the packed weight", self.format)
        result, rows = self._check(self.packed), self.packed.shape[1]
        check_layout(
            x, "x", x.dtype, (ids.shape[0], width) if x.dim() == 2 else (*ids.shape, width)
        )
        check_layout(self.results, "the results", x.dtype, (*ids.shape, rows))
        if self.bias is not None:
            check_device(self.bias, "bias", self.packed)
            check_layout(self.bias, "bias", x.dtype, (self.slots.shape[0], rows))
        return result

    def reference(self) -> Tensor:
        def through(expert: int, slot: int, x: Tensor) -> Tensor:
            bias = None if self.bias is None else self.bias[expert]
            return multiply(x, [Projection(self.packed[slot], self.format, bias)])

        return self._fill(len(self.packed), through)

    def prepare(self) -> Prepared:
        if self.results.numel() == 0:
            return self.x.new_empty(0)
        matrix = _arena_matrix(self.packed, find_format(self.format))
        return self._prepare((matrix,), [self.packed, *present(self.bias)], len(self.expert_ids))

    @classmethod
    def example(cls, problem: WaveProblem, geometry: Geometry) -> Self:
        resident = GroupedLinear.example(problem, geometry)
        return cls._example(resident, resident.packed, resident.format, resident.bias)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        return _wave_cases(GroupedLinear, format, dtype, profile)


@dataclass(eq=False)
class MoeWave(_Wave):
    """`moe` up to its weighted sum, into `[T, k, H]` of the backend's `entry_dtype`.

    Each entry gets the bits that it would get in a call of `moe` on `all_tokens`.
    """

    name, matrices, products = "_moe_wave", ("gate_up", "down"), 2

    gate_up: Tensor
    gate_up_format: str
    down: Tensor
    down_format: str
    activation: str
    all_tokens: int

    def check(self) -> Allocation:
        ids, gate_up, down = self.expert_ids, self.gate_up, self.down
        _, hidden = _check_arena(gate_up, "gate_up", self.gate_up_format)
        _, inner = _check_arena(down, "down", self.down_format)
        check_device(down, "down", gate_up)
        check_expert_shapes((*gate_up.shape[:2], hidden), (*down.shape[:2], inner))
        result = self._check(gate_up)
        check_layout(self.x, "x", self.x.dtype, (ids.shape[0], hidden))
        check_layout(self.results, "the results", self.results.dtype, (*ids.shape, hidden))
        check_activation(self.activation)
        if self.all_tokens < ids.shape[0]:
            raise ValueError(f"{ids.shape[0]} tokens cannot be a chunk of {self.all_tokens}")
        return result

    def check_for(self, entry_dtype: _EntryDtype) -> None:
        check_layout(self.results, "the results", entry_dtype(self.x.dtype), self.results.shape)

    def reference(self) -> Tensor:
        experts = GatedExperts(*self.arguments[4:-1])
        return self._fill(len(self.down), lambda _, slot, x: experts.through(slot, x))

    def prepare(self) -> Prepared:
        if self.expert_ids.numel() == 0:
            return self.x.new_empty(0)
        first = _arena_matrix(self.gate_up, find_format(self.gate_up_format), self.activation)
        second = _arena_matrix(self.down, find_format(self.down_format))
        return self._prepare((first, second), [self.gate_up, self.down], self.all_tokens)

    @classmethod
    def example(cls, problem: WaveProblem, geometry: Geometry) -> Self:
        resident = Moe.example(problem, geometry)
        return cls._example(resident, *resident.experts, len(resident.x))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        return _wave_cases(Moe, format, dtype, profile)


@dataclass(eq=False)
class MoeCombine(Operator):
    """The weighted sum that follows the last wave. A dropped entry's result may be anything."""

    name, in_doctor = "_moe_combine", False

    results: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    experts: int
    dtype: torch.dtype

    def check(self) -> Allocation:
        results, ids = self.results, self.expert_ids
        check_float_dtype(self.dtype, "dtype")
        check_routed(results, ids, results)
        _check_in_place(results, "the results", results)
        check_layout(results, "the results", results.dtype, (*ids.shape, *results.shape[-1:]))
        check_device(self.expert_weights, "expert_weights", results)
        check_routing_weights(self.expert_weights, ids)
        check_expert_count(self.experts)
        if results.numel() > _MOST_COMBINED_VALUES:
            raise ValueError(f"the results must be fewer than 2**31, got {list(results.shape)}")
        return Allocation((results.shape[0], results.shape[2]), self.dtype)

    def check_for(self, entry_dtype: _EntryDtype) -> None:
        check_layout(self.results, "the results", entry_dtype(self.dtype), self.results.shape)

    def reference(self) -> Tensor:
        return weighted_sum(*self.arguments[:4]).to(self.dtype)

    def prepare(self) -> Prepared:
        results, ids, weights = self.results, self.expert_ids, self.expert_weights
        if results.numel() == 0:
            return results.new_zeros(len(ids), results.shape[2])
        choices = choices_of(ids, self.experts)
        problem = CombineProblem(choices, self.dtype, weights.dtype, results.shape[2])
        return problem, [results, ids.contiguous(), weights.contiguous()]

    @classmethod
    def example(cls, problem: CombineProblem, geometry: None) -> Self:
        chosen = [[0, EXAMPLE_EXPERTS], [2, 1], [-1, 0]]
        ids = torch.tensor(chosen, dtype=problem.choices.dtype, device=CPU)
        results = Data(problem.dtype).normal(*ids.shape, 100)
        results[(ids < 0) | (ids >= EXAMPLE_EXPERTS)] = torch.nan
        weights = Data(problem.weight_dtype).normal(*ids.shape)
        return cls(results, ids, weights, EXAMPLE_EXPERTS, problem.dtype)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("combine", CombineProblem(Choices(1, 4, 32, torch.int64), dtype, dtype, 4096))


grouped_wave = define(GroupedWave)
moe_wave = define(MoeWave)
moe_combine = define(MoeCombine)
