"""Decoding whole rows of a packed weight: all of them, or an embedding's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._formats import Format, decode, find_format, row_chunks
from .._plan.launch import (
    LANES,
    METAL_TYPES,
    RUN_VALUES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
)
from .._plan.operands import present, weight_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_ids, check_matrix, check_packed
from .examples import CPU, Data, width_of
from .operator import Case, Operator, Prepared, define

_SIMDGROUPS = 4
_STEPS = 4


@dataclass(frozen=True)
class RowsProblem(Problem):
    """The operands are the ids, if any, and the packed weight."""

    format: Format
    dtype: torch.dtype
    out_shape: tuple[int, ...]
    table_rows: int
    weight_stride: int
    wide: bool
    # None decodes every row in order.
    id_dtype: torch.dtype | None

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        out = Allocation(self.out_shape, self.dtype)
        out_rows, width = math.prod(self.out_shape[:-1]), self.out_shape[-1]
        if out_rows == 0:
            return Plan((out,), ())
        gather = self.id_dtype is not None
        arguments = (
            *(self.format._decoder, METAL_TYPES[self.dtype], self.wide),
            *(gather, METAL_TYPES[self.id_dtype] if self.id_dtype else "uchar"),
            *(_SIMDGROUPS, _STEPS),
        )
        launch = Launch(
            Kernel("dequantize", arguments, _SIMDGROUPS * LANES, (self.format._header,)),
            divide_up(out_rows, _SIMDGROUPS) * divide_up(width, _STEPS * LANES * RUN_VALUES),
            # Every buffer must be bound, so the weight stands in for missing ids.
            (1, 0, 2) if gather else (0, 0, 1),
            (out_rows, self.table_rows, width, self.weight_stride),
        )
        return Plan((out,), (launch,))


def _prepare(
    packed: Tensor, format: Format, dtype: torch.dtype, ids: Tensor | None
) -> tuple[RowsProblem, list[Tensor]]:
    weight, width, wide = weight_rows(packed, format)
    outer, id_dtype = (packed.shape[:-1], None) if ids is None else (ids.shape, ids.dtype)
    problem = RowsProblem(
        format, dtype, (*outer, width), weight.count, weight.stride, wide, id_dtype
    )
    return problem, [*present(ids), weight.tensor]


def _typical(format: Format, dtype: torch.dtype, id_dtype: torch.dtype | None) -> RowsProblem:
    return RowsProblem(format, dtype, (8, 4096), 8, format.row_bytes(4096), True, id_dtype)


def _example_table(problem: RowsProblem) -> tuple[Tensor, str, torch.dtype]:
    packed = Data().packed(problem.format, 7, width_of(35, problem.format, problem.wide))
    return packed, problem.format.name, problem.dtype


class _Exact(Operator):
    matrices = ("packed",)

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        return 0.0


@dataclass(eq=False)
class Dequantize(_Exact):
    name = "dequantize"

    packed: Tensor
    format: str
    dtype: torch.dtype

    def check(self) -> Allocation:
        check_float_dtype(self.dtype, "dtype")
        _, width = check_packed(self.packed, self.format)
        return Allocation((*self.packed.shape[:-1], width), self.dtype)

    def reference(self) -> Tensor:
        packed, format = self.packed, find_format(self.format)
        width = format.row_width(packed.shape[-1])
        out = packed.new_empty(*packed.shape[:-1], width, dtype=self.dtype)
        rows = packed.reshape(-1, packed.shape[-1])
        for chunk in row_chunks(len(rows), width, packed.device):
            out.view(-1, width)[chunk] = decode(rows[chunk], format)
        return out

    def prepare(self) -> Prepared:
        return _prepare(self.packed, find_format(self.format), self.dtype, None)

    @classmethod
    def example(cls, problem: RowsProblem, geometry: None) -> Self:
        return cls(*_example_table(problem))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("decode", _typical(format, dtype, None))


@dataclass(eq=False)
class Embedding(_Exact):
    """An id out of range raises on the CPU. A GPU would have to be waited for, so it gives NaN."""

    name = "embedding"

    ids: Tensor
    packed: Tensor
    format: str
    dtype: torch.dtype

    def check(self) -> Allocation:
        _, width = check_matrix(self.packed, self.format)
        check_float_dtype(self.dtype, "dtype")
        check_ids(self.ids, "ids", self.packed)
        return Allocation((*self.ids.shape, width), self.dtype)

    def reference(self) -> Tensor:
        ids, packed = self.ids, self.packed
        unknown = (ids < 0) | (ids >= len(packed))
        if ids.is_cpu and unknown.any():
            raise IndexError(
                f"id {ids[unknown][0].item()} is out of range for a table of {len(packed)} rows"
            )
        out = Dequantize(packed[ids.masked_fill(unknown, 0)], self.format, self.dtype).reference()
        return out.masked_fill_(unknown.unsqueeze(-1), torch.nan)

    def prepare(self) -> Prepared:
        if len(self.packed) == 0:
            # An empty tensor has no buffer to bind, and every id is out of range.
            return self.packed.new_full(self.check().shape, torch.nan, dtype=self.dtype)
        return _prepare(self.packed, find_format(self.format), self.dtype, self.ids)

    @classmethod
    def example(cls, problem: RowsProblem, geometry: None) -> Self:
        ids = torch.tensor([6, 0, 3, 3, 1], dtype=problem.id_dtype, device=CPU)
        return cls(ids, *_example_table(problem))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("gather", _typical(format, dtype, torch.int64))


_dequantize = define(Dequantize)
embedding = define(Embedding)


def dequantize(packed: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode uint8 `[..., row_bytes]` to `[..., K]`. In float32 this equals ggml's, bit for bit."""
    decoded: Tensor = _dequantize(packed, format, dtype)
    return decoded
