"""Calls on routed experts, as a problem for the planner and its operands."""

import math

import torch
from torch import Tensor

from .._formats import Format
from .._plan import GROUP_VALUES, Choices, CombineProblem, ExpertMatrix, Slots, WaveProblem
from .interface import Experts, Projection
from .operands import WIDE_LOAD_BYTES, Rows, activation_rows, weight_rows


def expert_matrix(
    packed: Tensor, format: Format, activation: str | None = None
) -> tuple[Tensor, ExpertMatrix]:
    weight, width, wide = weight_rows(packed, format)
    outputs = packed.shape[1] // (2 if activation else 1)
    return weight.tensor, ExpertMatrix(format, outputs, width, weight.stride, wide, activation)


def choices_of(ids: Tensor, experts: int) -> Choices:
    return Choices(ids.shape[0], ids.shape[1], experts, ids.dtype)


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


def grouped_wave_call(
    out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, part: Projection
) -> tuple[WaveProblem, list[Tensor]]:
    matrix = _arena_matrix(part.packed, part.format)
    rows, biases = activation_rows(x, matrix.wide), []
    if part.bias is not None:
        biases.append(part.bias.contiguous())
    problem = WaveProblem(
        *(choices_of(ids, len(slots)), x.dtype, rows.stride, ids.shape[1] if x.dim() == 2 else 1),
        *((matrix,), bool(biases), len(ids)),
    )
    return problem, [out, rows.tensor, ids.contiguous(), slots, part.packed, *biases]


def moe_wave_call(
    results: Tensor, x: Tensor, ids: Tensor, slots: Tensor, experts: Experts, all_tokens: int
) -> tuple[WaveProblem, list[Tensor]]:
    first = _arena_matrix(experts.gate_up, experts.gate_up_format, experts.activation)
    second = _arena_matrix(experts.down, experts.down_format)
    rows = activation_rows(x, first.wide)
    problem = WaveProblem(
        *(choices_of(ids, len(slots)), x.dtype, rows.stride, ids.shape[1]),
        *((first, second), False, all_tokens),
    )
    return problem, [results, rows.tensor, ids.contiguous(), slots, experts.gate_up, experts.down]


def combine_call(
    results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
) -> tuple[CombineProblem, list[Tensor]]:
    problem = CombineProblem(choices_of(ids, experts), dtype, weights.dtype, results.shape[2])
    return problem, [results, ids.contiguous(), weights.contiguous()]
