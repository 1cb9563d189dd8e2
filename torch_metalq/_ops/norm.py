"""RMSNorm, which multiplies by its weight, or by one plus its weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import (
    GROUP_VALUES,
    LANES,
    METAL_TYPES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    float_param,
)
from .._plan.operands import WIDE_LOAD_BYTES, Rows, StridedRows, dense, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_like_x
from .examples import Data
from .operator import Case, Needs, Operator, Prepared, define, widened

DEFAULT_EPS = 1e-6
# One this large shows if it is misplaced.
EXAMPLE_EPS = 0.5
_SIMDGROUPS = 8
# A longer row is shared by a whole threadgroup.
_SIMDGROUP_WIDTH = 512


class NormKind(NamedTuple):
    eps: float
    one_plus: bool

    @property
    def type_name(self) -> str:
        return "OnePlusRmsNorm" if self.one_plus else "RmsNorm"


TYPICAL_NORM = NormKind(1e-5, one_plus=False)


@dataclass(frozen=True)
class NormProblem(Problem):
    """The operands are x and the weight."""

    dtype: torch.dtype
    out_shape: tuple[int, ...]
    x: StridedRows
    wide: bool
    kind: NormKind

    def launch(self, operands: tuple[int, int, int], sharers: int) -> Launch:
        arguments = (self.kind.type_name, METAL_TYPES[self.dtype], self.wide)
        kernel = Kernel("rms_norm", (*arguments, _SIMDGROUPS, sharers), _SIMDGROUPS * LANES)
        groups = divide_up(self.x.rows, _SIMDGROUPS // sharers)
        return Launch(kernel, groups, operands, (*self.x.params, float_param(self.kind.eps)))

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        out = Allocation(self.out_shape, self.dtype)
        if 0 in out.shape:
            return Plan((out,), ())
        sharers = 1 if self.x.width <= _SIMDGROUP_WIDTH else _SIMDGROUPS
        return Plan((out,), (self.launch((0, 1, 2), sharers),))


@dataclass(eq=False)
class RmsNorm(Operator):
    name = "rms_norm"

    x: Tensor
    weight: Tensor
    eps: float = DEFAULT_EPS
    one_plus: bool = False

    def check(self) -> Allocation:
        check_float_dtype(self.x.dtype, "x")
        if self.x.dim() == 0:
            raise ValueError("x must have shape [..., K], got a scalar")
        check_like_x(self.x, self.weight, "the norm's weight", self.x.shape[-1:])
        return Allocation(self.x.shape, self.x.dtype)

    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """x, one over its root mean square, and the gain."""
        x = widened(self.x)
        inverse = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return x, inverse, widened(self.weight) + self.one_plus

    def reference(self) -> Tensor:
        x, inverse, gain = self._factors()
        return (x * inverse * gain).to(self.x.dtype).contiguous()

    def prepare(self) -> Prepared:
        x, rows = strided_rows(self.x)
        wide = rows.width % GROUP_VALUES == 0 and all(
            Rows(x, 0, stride).is_aligned(WIDE_LOAD_BYTES) for stride in rows.strides
        )
        kind = NormKind(self.eps, self.one_plus)
        return NormProblem(x.dtype, tuple(x.shape), rows, wide, kind), [x, dense(self.weight, wide)]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        (x, inverse, gain), grad = self._factors(), grad.float()
        unit, grad_unit = x * inverse, grad * gain
        grad_x = inverse * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
        grad_weight = (grad * unit).sum_to_size(gain.shape)
        return {"x": grad_x.to(self.x.dtype), "weight": grad_weight.to(self.x.dtype)}

    @classmethod
    def example(cls, problem: NormProblem, geometry: None) -> Self:
        data, width = Data(problem.dtype), problem.x.width
        if not problem.wide and width % GROUP_VALUES == 0:
            width -= 1
        x = 2 * data.normal(2, 3, 3, width)
        return cls(x, data.normal(width), EXAMPLE_EPS, problem.kind.one_plus)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        heads = StridedRows.adjacent(32, 128)
        yield Case("norm", NormProblem(dtype, (32, 128), heads, True, TYPICAL_NORM))


rms_norm = define(RmsNorm)
