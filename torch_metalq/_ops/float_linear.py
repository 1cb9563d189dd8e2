"""A mat-vec with an ordinary float weight: a router's, an adapter's, or a layer left in float."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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
    power_of_two_from,
)
from .._plan.operands import WIDE_LOAD_BYTES, activation_rows, present, starts_aligned
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_layout, check_like_x
from .examples import Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, RmsNorm
from .operator import MAT_VEC_BOUNDS, Case, Operator, Prepared, define, in_a_row, widened

# Up to here the wait for memory takes longer than the reading, so work is spread thinly.
_FEW_ROWS = 512
# The tokens, and the rows, of a team that takes more than one.
_TILE = 4
# With many rows a thread takes up to this many runs of each, to repay summing across its team.
_SHARE_RUNS = 4
_FEWEST_THREADS, _MOST_THREADS = 128, 256
_X, _WEIGHT = 0, 1


class Team(NamedTuple):
    """See float_linear.metal."""

    tokens: int
    rows: int
    runs: int
    sharers: int


@dataclass(frozen=True)
class FloatLinearProblem(Problem):
    """The operands are x and the weight, then any of the bias, the norm's weight and `normed`."""

    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    out: Allocation
    tokens: int
    width: int
    x_stride: int
    # Whether every row is whole runs that 16-byte loads can read.
    wide: bool
    has_bias: bool = False
    norm: NormKind | None = None
    keeps_normed: bool = False
    scale: float = 1.0

    @property
    def rows(self) -> int:
        return self.out.shape[-1]

    @property
    def team(self) -> Team:
        runs = power_of_two_from(divide_up(self.width, RUN_VALUES))
        if self.rows <= _FEW_ROWS:
            tokens, rows, sharers = 1 if self.tokens <= _TILE else _TILE, 1, runs
        else:
            tokens, rows = 1 if self.tokens == 1 else _TILE, _TILE
            sharers = max(min(runs, LANES), runs // _SHARE_RUNS)
        sharers = min(sharers, _MOST_THREADS)
        # As many runs in flight as an Apple GPU has registers for.
        halvings = (tokens > 1) + (rows > 1) + (self.x_dtype == torch.float32)
        most_runs = max(1, 4 >> halvings) if self.wide else 1
        return Team(tokens, rows, min(runs // sharers, most_runs), sharers)

    def of_one(self, sequences: int) -> Self:
        return replace(self, tokens=divide_up(self.tokens, sequences))

    def plan_like(self, lone: Plan, sequences: int, profile: Profile) -> Plan:
        return self._plan_with(self.of_one(sequences).team)

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        return self._plan_with(self.team)

    def _plan_with(self, team: Team) -> Plan:
        if not self.tokens:
            return Plan((self.out,), ())
        norm = self.norm
        teams = divide_up(_FEWEST_THREADS, team.sharers)
        types = (METAL_TYPES[dtype] for dtype in (self.x_dtype, self.weight_dtype, self.out.dtype))
        names = (norm.type_name if norm else "NoNorm", *types)
        kernel = Kernel("float_linear", (*names, self.wide, *team, teams), teams * team.sharers)
        groups = divide_up(self.tokens, team.tokens) * divide_up(self.rows, teams * team.rows)

        # Every buffer must be bound, so another stands in for one that is missing.
        bias = _WEIGHT + self.has_bias
        y = bias + bool(norm) + self.keeps_normed + 1
        operands = (_X, _WEIGHT, bias, bias + 1 if norm else _X, y - self.keeps_normed, y)
        params = (
            *(self.tokens, self.rows, self.width, self.x_stride),
            *(int(self.has_bias), int(self.keeps_normed), float_param(norm.eps if norm else 0)),
            float_param(self.scale),
        )
        return Plan((self.out,), (Launch(kernel, groups, operands, params),))


@dataclass(eq=False)
class FloatLinear(Operator):
    """`linear(scale * rms_norm(x))`. `normed` gets the normalised x, and must not overlap x."""

    name, writes = "_float_linear", ("normed",)

    x: Tensor
    weight: Tensor
    dtype: torch.dtype
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False
    normed: Tensor | None = None
    scale: float = 1.0

    def check(self) -> Allocation:
        x, weight = self.x, self.weight
        for dtype, what in ((x.dtype, "x"), (weight.dtype, "weight"), (self.dtype, "dtype")):
            check_float_dtype(dtype, what)
        if weight.dim() != 2 or 0 in weight.shape:
            raise ValueError(
                f"weight must have shape [N, K], with both at least 1; got {list(weight.shape)}"
            )
        rows, width = weight.shape
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(
                f"x must have shape [..., {width}], to match the weight's K; got {list(x.shape)}"
            )
        for tensor, what in ((weight, "weight"), (self.bias, "bias")):
            if tensor is not None and tensor.device != x.device:
                raise ValueError(f"{what} is on {tensor.device} but x is on {x.device}")
        if self.bias is not None:
            check_layout(self.bias, "bias", weight.dtype, (rows,))
        if self.norm_weight is not None:
            check_like_x(x, self.norm_weight, "the norm's weight", (width,))
        if self.normed is not None:
            if self.norm_weight is None:
                raise ValueError("normed is given, but there is no norm_weight to normalise x by")
            check_like_x(x, self.normed, "normed", x.shape)
            if not self.normed.is_contiguous():
                raise ValueError("normed must be contiguous, because it is written in place")
        return Allocation((*x.shape[:-1], rows), self.dtype)

    def reference(self) -> Tensor:
        x = self.x
        if self.norm_weight is not None:
            x = RmsNorm(x, self.norm_weight, self.norm_eps, self.norm_one_plus).reference()
        if self.normed is not None:
            self.normed.copy_(x)
        bias = None if self.bias is None else widened(self.bias)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(self.scale * widened(x), widened(self.weight), bias).to(self.dtype)

    def prepare(self) -> Prepared:
        x, weight, width = activation_rows(self.x, wide=False), self.weight, self.x.shape[-1]
        (weight,), of_norm = present(weight), present(self.norm_weight, self.normed)
        wide = (
            width % RUN_VALUES == 0
            and x.is_aligned(WIDE_LOAD_BYTES)
            and all(map(starts_aligned, (weight, *of_norm)))
        )
        problem = FloatLinearProblem(
            x_dtype=self.x.dtype,
            weight_dtype=weight.dtype,
            out=Allocation((*self.x.shape[:-1], len(weight)), self.dtype),
            tokens=x.count,
            width=width,
            x_stride=x.stride,
            wide=wide,
            has_bias=self.bias is not None,
            norm=NormKind(self.norm_eps, self.norm_one_plus) if of_norm else None,
            keeps_normed=self.normed is not None,
            scale=self.scale,
        )
        return problem, [x.tensor, weight, *present(self.bias), *of_norm]

    def outcome(self, result: Tensor) -> Tensor:
        return in_a_row(result, self.normed)

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        rounded = [self.dtype] if self.norm_weight is None else [self.dtype, self.x.dtype]
        return max(MAT_VEC_BOUNDS[dtype] for dtype in rounded)

    @classmethod
    def example(cls, problem: FloatLinearProblem, geometry: None) -> Self:
        team, data = problem.team, Data()
        tokens = team.tokens + 1 if team.tokens > 1 else 1
        rows = _FEW_ROWS + 3 if team.rows > 1 else 11
        # No longer than it takes to get the largest team, and give it a ragged last round.
        width = min(problem.width, (_MOST_THREADS * _SHARE_RUNS + 5) * RUN_VALUES)
        if not problem.wide and width % RUN_VALUES == 0:
            width -= 1
        x, gains = (
            data.normal(*shape).to(problem.x_dtype) for shape in ((tokens, width), (width,))
        )
        weight = (data.normal(rows, width) / width**0.5).to(problem.weight_dtype)
        plain = (2 * x, weight, problem.out.dtype, data.normal(rows).to(weight.dtype))
        if problem.norm is None:
            return cls(*plain, scale=0.75)
        return cls(*plain, gains, EXAMPLE_EPS, problem.norm.one_plus, torch.zeros_like(x), 0.75)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        out = Allocation((1, 128), dtype)
        router = FloatLinearProblem(dtype, dtype, out, 1, 2048, 0, True, norm=TYPICAL_NORM)
        yield Case("float", router)


float_linear = define(FloatLinear)
