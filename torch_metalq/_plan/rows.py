"""Plans that decode whole rows. The operands are the ids, if any, and the packed weight."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch

from .._formats import Format
from .launch import LANES, METAL_TYPES, RUN_VALUES, Allocation, Kernel, Launch, Plan, divide_up

_SIMDGROUPS = 4
_STEPS = 4


@dataclass(frozen=True)
class RowsProblem:
    format: Format
    dtype: torch.dtype
    out_shape: tuple[int, ...]
    table_rows: int
    weight_stride: int
    wide: bool
    # None decodes every row in order.
    id_dtype: torch.dtype | None


@lru_cache(maxsize=4096)
def plan_rows(problem: RowsProblem) -> Plan:
    out = Allocation(problem.out_shape, problem.dtype)
    out_rows, width = math.prod(problem.out_shape[:-1]), problem.out_shape[-1]
    if out_rows == 0:
        return Plan((out,), ())
    gather = problem.id_dtype is not None
    arguments = (
        *(problem.format._decoder, METAL_TYPES[problem.dtype], problem.wide),
        *(gather, METAL_TYPES[problem.id_dtype] if problem.id_dtype else "uchar"),
        *(_SIMDGROUPS, _STEPS),
    )
    launch = Launch(
        Kernel("dequantize", arguments, _SIMDGROUPS * LANES, (problem.format._header,)),
        divide_up(out_rows, _SIMDGROUPS) * divide_up(width, _STEPS * LANES * RUN_VALUES),
        # Every buffer must be bound, so the weight stands in for missing ids.
        (1, 0, 2) if gather else (0, 0, 1),
        (out_rows, problem.table_rows, width, problem.weight_stride),
    )
    return Plan((out,), (launch,))
