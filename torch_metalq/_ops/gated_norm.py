"""The RMSNorm that ends a recurrent layer, with the SiLU of a gate before it or after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format
from .._plan.launch import (
    LANES,
    METAL_TYPES,
    RUN_VALUES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    float_param,
)
from .._plan.operands import WIDE_LOAD_BYTES, Rows, StridedRows, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_like_x
from .examples import Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS
from .operator import Case, Operator, Prepared, define, widened

_SIMDGROUPS = 8
# A longer row is shared by a whole threadgroup.
_SIMDGROUP_WIDTH = LANES * RUN_VALUES


@dataclass(frozen=True)
class GatedNormProblem(Problem):
    """The operands are x, the gate and the weight."""

    dtype: torch.dtype
    out_shape: tuple[int, ...]
    x: StridedRows
    gate: StridedRows
    wide: bool
    gate_first: bool
    groups: int = 1
    eps: float = DEFAULT_EPS

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        out = Allocation(self.out_shape, self.dtype)
        if 0 in out.shape:
            return Plan((out,), ())
        sharers = 1 if self.x.width <= _SIMDGROUP_WIDTH else _SIMDGROUPS
        arguments = (METAL_TYPES[self.dtype], self.wide, self.gate_first, _SIMDGROUPS, sharers)
        launch = Launch(
            Kernel("gated_norm", arguments, _SIMDGROUPS * LANES),
            divide_up(self.x.rows, _SIMDGROUPS // sharers),
            (0, 1, 2, 3),
            (*self.x.params, *self.gate.params, self.groups, float_param(self.eps)),
        )
        return Plan((out,), (launch,))


@dataclass(eq=False)
class GatedNorm(Operator):
    """`norm(x) * silu(gate)`, or with `gate_first`, `norm(x * silu(gate))`.

    The weight has x's last dimension, or its last two, which gives each group its own.
    """

    name = "_gated_norm"

    x: Tensor
    gate: Tensor
    weight: Tensor
    eps: float = DEFAULT_EPS
    gate_first: bool = False

    def check(self) -> Allocation:
        x = self.x
        check_float_dtype(x.dtype, "x")
        if x.dim() == 0:
            raise ValueError("x must have shape [..., K], got a scalar")
        check_like_x(x, self.gate, "gate", x.shape)
        shape = x.shape[-2:] if self.weight.dim() == 2 else x.shape[-1:]
        check_like_x(x, self.weight, "the norm's weight", shape)
        return Allocation(x.shape, x.dtype)

    def reference(self) -> Tensor:
        x = widened(self.x)
        gated = x * F.silu(widened(self.gate))
        squares = (gated if self.gate_first else x).square().mean(-1, keepdim=True)
        return (gated * (squares + self.eps).rsqrt() * self.weight).to(self.x.dtype).contiguous()

    def prepare(self) -> Prepared:
        (x, rows), (gate, gates) = strided_rows(self.x), strided_rows(self.gate)
        weight = self.weight.contiguous()
        strides = ((x, rows.strides), (gate, gates.strides), (weight, (0,)))
        wide = rows.width % RUN_VALUES == 0 and all(
            Rows(tensor, 0, step).is_aligned(WIDE_LOAD_BYTES)
            for tensor, steps in strides
            for step in steps
        )
        groups = len(weight) if weight.dim() == 2 else 1
        problem = GatedNormProblem(
            x.dtype, tuple(x.shape), rows, gates, wide, self.gate_first, groups, self.eps
        )
        return problem, [x, gate, weight]

    @classmethod
    def example(cls, problem: GatedNormProblem, geometry: None) -> Self:
        data, width = Data(problem.dtype), problem.x.width
        if not problem.wide and width % RUN_VALUES == 0:
            width -= 1
        x, gate = (2 * data.normal(3, 3, width) for _ in range(2))
        return cls(x, gate, data.normal(3, width), EXAMPLE_EPS, problem.gate_first)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        heads = StridedRows.adjacent(32, 128)
        yield Case("gated norm", GatedNormProblem(dtype, (32, 128), heads, heads, True, False))


gated_norm = define(GatedNorm)
