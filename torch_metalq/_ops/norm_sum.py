"""The end of a block that normalises its result before it joins the residual, as Gemma's do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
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
from .._plan.operands import WIDE_LOAD_BYTES, dense, starts_aligned
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_like_x
from .examples import Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, RmsNorm
from .operator import Case, Operator, Prepared, define, in_a_row, widened

_SIMDGROUPS = 8
_ROUND_VALUES = _SIMDGROUPS * LANES * RUN_VALUES
# A threadgroup holds all of a row's operands in registers, so that it waits for memory only once.
_MOST_ROW_BYTES = 64 << 10
_REQUIRED = ("x", "weight", "residual")
_OPTIONAL = ("scale", "x_weight", "other", "other_weight", "next_weight", "normed")


def serves_rows(width: int, dtype: torch.dtype, is_paired: bool, has_next: bool) -> bool:
    operands = len(_REQUIRED) + 3 * is_paired + has_next
    held = divide_up(width, _ROUND_VALUES) * _ROUND_VALUES * operands * dtype.itemsize
    return width % RUN_VALUES == 0 and 0 < held <= _MOST_ROW_BYTES


@dataclass(frozen=True)
class NormSumProblem(Problem):
    """The operands are the tensors that were given, in the schema's order."""

    out: Allocation
    kind: NormKind
    # The names of the optional ones.
    given: tuple[str, ...] = ()

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        if 0 in self.out.shape:
            return Plan((self.out,), ())
        names, width = _REQUIRED + self.given, self.out.shape[-1]
        arguments = (
            *(self.kind.type_name, METAL_TYPES[self.out.dtype], "other" in names),
            *("normed" in names, divide_up(width, _ROUND_VALUES), _SIMDGROUPS),
        )
        # x stands in for an input that is absent, and the result for `normed`.
        places = dict.fromkeys(_REQUIRED + _OPTIONAL, 0) | {"normed": len(names)}
        places |= {name: place for place, name in enumerate(names)}
        launch = Launch(
            Kernel("norm_sum", arguments, _SIMDGROUPS * LANES),
            torch.Size(self.out.shape[:-1]).numel(),
            (*places.values(), len(names)),
            (width, float_param(self.kind.eps), int("scale" in names)),
        )
        return Plan((self.out,), (launch,))


@dataclass(eq=False)
class NormSum(Operator):
    """`scale * (residual + rms_norm(x, weight))`. `normed` gets that result's own norm.

    With `other`, x is first made `rms_norm(x, x_weight) + rms_norm(other, other_weight)`.
    """

    name, writes = "_norm_sum", ("normed",)

    x: Tensor
    weight: Tensor
    residual: Tensor
    eps: float = DEFAULT_EPS
    one_plus: bool = False
    scale: Tensor | None = None
    x_weight: Tensor | None = None
    other: Tensor | None = None
    other_weight: Tensor | None = None
    next_weight: Tensor | None = None
    normed: Tensor | None = None

    def check(self) -> Allocation:
        x, named = self.x, vars(self)
        result = RmsNorm(x, self.weight).check()
        for group in (("x_weight", "other", "other_weight"), ("next_weight", "normed")):
            if len({named[name] is None for name in group}) > 1:
                raise ValueError(f"{' and '.join(group)} must be given together")
        shapes = {"scale": (1,), **dict.fromkeys(("residual", "other", "normed"), x.shape)}
        for name in ("residual", *self._given):
            check_like_x(x, named[name], name, shapes.get(name, x.shape[-1:]))
        if not serves_rows(x.shape[-1], x.dtype, self.other is not None, self.normed is not None):
            raise ValueError(
                f"rows must be a multiple of {RUN_VALUES} wide, and a row of each operand must "
                f"together fit {_MOST_ROW_BYTES} bytes; got a width of {x.shape[-1]}"
            )
        if self.normed is not None and not self.normed.is_contiguous():
            raise ValueError("normed must be contiguous, because it is written in place")
        return result

    @property
    def _given(self) -> tuple[str, ...]:
        return tuple(name for name in _OPTIONAL if getattr(self, name) is not None)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return RmsNorm(widened(x), weight, self.eps, self.one_plus).reference()

    def reference(self) -> Tensor:
        x = self.x
        if self.x_weight is not None and self.other is not None and self.other_weight is not None:
            x = self._norm(x, self.x_weight) + self._norm(self.other, self.other_weight)
        y = self._norm(x, self.weight) + self.residual
        y = (y if self.scale is None else y * self.scale).to(self.x.dtype).contiguous()
        if self.normed is not None and self.next_weight is not None:
            self.normed.copy_(self._norm(y, self.next_weight))
        return y

    def prepare(self) -> Prepared:
        if self.normed is not None and not starts_aligned(self.normed):
            raise ValueError(f"normed must start at a multiple of {WIDE_LOAD_BYTES} bytes")
        out, kind = Allocation(tuple(self.x.shape), self.x.dtype), NormKind(self.eps, self.one_plus)
        operands = [dense(getattr(self, n), wide=n != "scale") for n in _REQUIRED + self._given]
        return NormSumProblem(out, kind, self._given), operands

    def outcome(self, result: Tensor) -> Tensor:
        return in_a_row(result, self.normed)

    @classmethod
    def example(cls, problem: NormSumProblem, geometry: None) -> Self:
        data, width = Data(problem.out.dtype), problem.out.shape[-1]
        shapes = {"scale": (1,), **dict.fromkeys(("x", "residual", "other", "normed"), (2, width))}
        names = {*_REQUIRED, *problem.given, "scale"}
        tensors = {name: data.normal(*shapes.get(name, (width,))) for name in sorted(names)}
        tensors["scale"].fill_(0.75)
        return cls(**tensors, eps=EXAMPLE_EPS, one_plus=problem.kind.one_plus)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case(
            "norm sum", NormSumProblem(Allocation((1, 1536), dtype), TYPICAL_NORM, _OPTIONAL)
        )


norm_sum = define(NormSum)
