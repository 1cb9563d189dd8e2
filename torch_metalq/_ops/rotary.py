"""Rotary position embedding, on the first R values of each head, whose halves are the pairs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .._plan.operands import StridedRows, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_like_x
from .examples import Data
from .operator import Case, Needs, Operator, Prepared, define, widened

_SIMDGROUPS = 8


@dataclass(frozen=True)
class RotaryProblem(Problem):
    """The operands are x, the cosines and the sines."""

    dtype: torch.dtype
    x: StridedRows
    turned: int
    angles_stride: int

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        x = self.x
        launch = Launch(
            Kernel("rotary", (METAL_TYPES[self.dtype], _SIMDGROUPS), _SIMDGROUPS * LANES),
            divide_up(x.rows, _SIMDGROUPS),
            (0, 1, 2, 3),
            (*x.params, self.turned, self.angles_stride),
        )
        return Plan((Allocation((*x.sizes, x.width), self.dtype),), (launch,) if x.rows else ())


def _quarter_turned(values: Tensor) -> Tensor:
    first, second = values.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


@dataclass(eq=False)
class Rotary(Operator):
    name = "rotary"

    x: Tensor
    cos: Tensor
    sin: Tensor

    def check(self) -> Allocation:
        x, cos = self.x, self.cos
        check_float_dtype(x.dtype, "x")
        if x.dim() != 4:
            raise ValueError(f"x must have shape [batch, heads, tokens, D], got {list(x.shape)}")
        batch, _, tokens, size = x.shape
        if (
            cos.dim() != 3
            or (cos.shape[0] != batch and cos.shape[0] != 1)
            or cos.shape[1] != tokens
            or cos.shape[2] % 2
            or not 0 < cos.shape[2] <= size
        ):
            raise ValueError(
                f"cos must have shape [{batch} or 1, {tokens}, R], with R even and from 2 to "
                f"{size}; got {list(cos.shape)}"
            )
        check_like_x(x, cos, "cos", cos.shape)
        check_like_x(x, self.sin, "sin", cos.shape)
        return Allocation(x.shape, x.dtype)

    def reference(self) -> Tensor:
        y, size = self.x.clone(memory_format=torch.contiguous_format), self.cos.shape[-1]
        values = widened(self.x[..., :size])
        y[..., :size] = values * self.cos[:, None] + _quarter_turned(values) * self.sin[:, None]
        return y

    def prepare(self) -> Prepared:
        x, rows = strided_rows(self.x)
        sequences, tokens, turned = self.cos.shape
        problem = RotaryProblem(x.dtype, rows, turned, tokens * turned if sequences > 1 else 0)
        return problem, [x, self.cos.contiguous(), self.sin.contiguous()]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        size = self.cos.shape[-1]
        # The transpose is a rotation too, by sines that have changed halves and sign.
        found = {"x": rotary(grad, self.cos, -self.sin.roll(size // 2, dims=-1))}
        if "cos" in needs or "sin" in needs:
            values = self.x[..., :size]
            for name, factor in (("cos", values), ("sin", _quarter_turned(values))):
                found[name] = (grad[..., :size] * factor).sum(1).sum_to_size(self.cos.shape)
        return found

    @classmethod
    def example(cls, problem: RotaryProblem, geometry: None) -> Self:
        data = Data(problem.dtype)
        return cls(data.normal(2, 3, 5, 80), data.normal(2, 5, 72), data.normal(2, 5, 72))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("rotary", RotaryProblem(dtype, StridedRows.adjacent(32, 128), 128, 0))


rotary = define(Rotary)
