"""Plans that work on each row of x alone: RMSNorm and rotary embedding."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from .launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param

_SIMDGROUPS = 8
# A longer row is shared by a whole threadgroup.
_SIMDGROUP_WIDTH = 512


class StridedRows(NamedTuple):
    """Dense rows in three dimensions."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def params(self) -> tuple[int, ...]:
        """As in shaders/strided_rows.h."""
        return self.rows, self.width, *self.sizes[1:], *self.strides


class NormKind(NamedTuple):
    eps: float
    one_plus: bool

    @property
    def type_name(self) -> str:
        return "OnePlusRmsNorm" if self.one_plus else "RmsNorm"


@dataclass(frozen=True)
class NormProblem:
    """The operands are x and the weight."""

    dtype: torch.dtype
    out_shape: tuple[int, ...]
    x: StridedRows
    wide: bool
    kind: NormKind


@dataclass(frozen=True)
class RotaryProblem:
    """The operands are x, the cosines and the sines."""

    dtype: torch.dtype
    x: StridedRows
    turned: int
    angles_stride: int


def norm_sharers(width: int) -> int:
    return 1 if width <= _SIMDGROUP_WIDTH else _SIMDGROUPS


def norm_launch(problem: NormProblem, operands: tuple[int, int, int], sharers: int) -> Launch:
    arguments = (problem.kind.type_name, METAL_TYPES[problem.dtype], problem.wide)
    kernel = Kernel("rms_norm", (*arguments, _SIMDGROUPS, sharers), _SIMDGROUPS * LANES)
    groups = divide_up(problem.x.rows, _SIMDGROUPS // sharers)
    return Launch(kernel, groups, operands, (*problem.x.params, float_param(problem.kind.eps)))


@lru_cache(maxsize=4096)
def plan_norm(problem: NormProblem) -> Plan:
    out = Allocation(problem.out_shape, problem.dtype)
    if 0 in out.shape:
        return Plan((out,), ())
    return Plan((out,), (norm_launch(problem, (0, 1, 2), norm_sharers(problem.x.width)),))


@lru_cache(maxsize=4096)
def plan_rotary(problem: RotaryProblem) -> Plan:
    x = problem.x
    launch = Launch(
        Kernel("rotary", (METAL_TYPES[problem.dtype], _SIMDGROUPS), _SIMDGROUPS * LANES),
        divide_up(x.rows, _SIMDGROUPS),
        (0, 1, 2, 3),
        (*x.params, problem.turned, problem.angles_stride),
    )
    return Plan((Allocation((*x.sizes, x.width), problem.dtype),), (launch,) if x.rows else ())
