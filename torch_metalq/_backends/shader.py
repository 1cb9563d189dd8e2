"""The ops on any runtime that can launch the shaders."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._formats import Format
from .._plan import (
    GROUP_VALUES,
    Choices,
    ExpertMatrix,
    Geometry,
    GroupedProblem,
    LinearProblem,
    MoeProblem,
    Plan,
    Problem,
    Profile,
    RowsProblem,
    plan_for,
)
from .interface import Experts
from .reference import ReferenceBackend

_WIDE_LOAD_BYTES = 16
_LAST_RESORT = ReferenceBackend()


class Runtime(Protocol):
    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        """Compile what is new in the plan and enqueue its launches."""


class _Rows(NamedTuple):
    """A tensor read as `count` dense rows, `stride` elements apart."""

    tensor: Tensor
    count: int  # type: ignore[assignment]
    stride: int

    def is_aligned(self, to_bytes: int) -> bool:
        size = self.tensor.element_size()
        # An MPS tensor has no address, but its buffer starts on a page.
        base = 0 if self.tensor.is_mps else self.tensor.untyped_storage().data_ptr()
        start = base + int(self.tensor.storage_offset()) * size
        return start % to_bytes == 0 and self.stride * size % to_bytes == 0


def _as_rows(tensor: Tensor, alignment: int) -> _Rows:
    """Read the tensor in place where one stride spans its rows, else from a copy."""
    *outer, width = tensor.shape
    count = math.prod(outer)
    steps = [(size, step) for size, step in zip(outer, tensor.stride(), strict=False) if size > 1]
    if (width == 1 or tensor.stride(-1) == 1) and all(
        steps[i - 1][1] == size * step for i, (size, step) in enumerate(steps) if i
    ):
        rows = _Rows(tensor, count, steps[-1][1] if steps else 0)
        if rows.is_aligned(alignment):
            return rows
    return _Rows(tensor.clone(memory_format=torch.contiguous_format), count, width)


def _weight_rows(packed: Tensor, format: Format) -> tuple[_Rows, int, bool]:
    """The rows, their width in values, and whether kernels may use wide loads."""
    # As shaders/block.h expects.
    weight = _as_rows(packed, math.gcd(format.block_bytes, _WIDE_LOAD_BYTES))
    width = format.row_width(packed.shape[-1])
    wide = format.block_size > 1 or (
        width % GROUP_VALUES == 0 and weight.is_aligned(_WIDE_LOAD_BYTES)
    )
    return weight, width, wide


def _activation_rows(x: Tensor, wide: bool) -> _Rows:
    return _as_rows(x, _WIDE_LOAD_BYTES if wide else x.element_size())


def _expert_matrix(
    packed: Tensor, format: Format, activation: str | None = None
) -> tuple[Tensor, ExpertMatrix]:
    weight, width, wide = _weight_rows(packed, format)
    outputs = packed.shape[1] // (2 if activation else 1)
    return weight.tensor, ExpertMatrix(format, outputs, width, weight.stride, wide, activation)


def _choices(ids: Tensor, packed: Tensor) -> Choices:
    return Choices(ids.shape[0], ids.shape[1], experts=len(packed), dtype=ids.dtype)


@dataclass(frozen=True)
class ShaderBackend:
    name: str
    runtime: Runtime
    profile: Profile
    # Overrides the planner's choice for a product, and is not vetted.
    geometry: Geometry | None = None
    # Gives a plan whose kernels are known to work on this GPU, or None if there is none.
    vetted_plan: Callable[[Problem], Plan | None] | None = None

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor:
        weight, width, wide = _weight_rows(packed, format)
        tokens = _activation_rows(x, wide)
        problem = LinearProblem(
            format=format,
            dtype=x.dtype,
            out_shape=(*x.shape[:-1], weight.count),
            tokens=tokens.count,
            rows=weight.count,
            width=width,
            x_stride=tokens.stride,
            weight_stride=weight.stride,
            has_bias=bias is not None,
            wide=wide,
        )
        inputs = [tokens.tensor, weight.tensor, *([] if bias is None else [bias.contiguous()])]
        y = self._run(problem, inputs)
        return _LAST_RESORT.linear(x, packed, format, bias) if y is None else y

    def dequantize(self, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        weight, width, wide = _weight_rows(packed, format)
        shape = (*packed.shape[:-1], width)
        problem = RowsProblem(format, dtype, shape, weight.count, weight.stride, wide, None)
        rows = self._run(problem, [weight.tensor])
        return _LAST_RESORT.dequantize(packed, format, dtype) if rows is None else rows

    def embedding(self, ids: Tensor, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        weight, width, wide = _weight_rows(packed, format)
        shape = (*ids.shape, width)
        if weight.count == 0:
            # An empty tensor has no buffer to bind, and every id is out of range.
            return packed.new_full(shape, torch.nan, dtype=dtype)
        problem = RowsProblem(format, dtype, shape, weight.count, weight.stride, wide, ids.dtype)
        rows = self._run(problem, [ids.contiguous(), weight.tensor])
        return _LAST_RESORT.embedding(ids, packed, format, dtype) if rows is None else rows

    def grouped_linear(
        self, x: Tensor, ids: Tensor, packed: Tensor, format: Format, bias: Tensor | None
    ) -> Tensor:
        if ids.numel() == 0 or packed.shape[1] == 0:
            return x.new_empty(*ids.shape, packed.shape[1])
        weight, matrix = _expert_matrix(packed, format)
        rows = _activation_rows(x, matrix.wide)
        problem = GroupedProblem(
            choices=_choices(ids, packed),
            dtype=x.dtype,
            x_stride=rows.stride,
            x_entries=ids.shape[1] if x.dim() == 2 else 1,
            matrix=matrix,
            has_bias=bias is not None,
        )
        inputs = [rows.tensor, ids.contiguous(), weight]
        y = self._run(problem, inputs if bias is None else [*inputs, bias.contiguous()])
        return _LAST_RESORT.grouped_linear(x, ids, packed, format, bias) if y is None else y

    def moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if ids.numel() == 0:
            return x.new_zeros(x.shape)
        gate_up, first = _expert_matrix(experts.gate_up, experts.gate_up_format, experts.activation)
        down, second = _expert_matrix(experts.down, experts.down_format)
        rows = _activation_rows(x, first.wide)
        problem = MoeProblem(
            _choices(ids, down), x.dtype, rows.stride, weights.dtype, first, second
        )
        y = self._run(problem, [rows.tensor, ids.contiguous(), weights.contiguous(), gate_up, down])
        return _LAST_RESORT.moe(x, ids, weights, experts) if y is None else y

    def _run(self, problem: Problem, inputs: list[Tensor]) -> Tensor | None:
        if self.vetted_plan is None or self.geometry is not None:
            plan = plan_for(problem, self.profile, self.geometry)
        elif (vetted := self.vetted_plan(problem)) is not None:
            plan = vetted
        else:
            return None
        made = [inputs[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
        if plan.launches:
            self.runtime.launch(plan, inputs + made)
        return made[0]
