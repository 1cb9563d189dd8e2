"""A product that gates values from elsewhere, as Gemma 4's does with its per-layer embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import Allocation
from .._plan.operands import activation_rows
from .._plan.profiles import Geometry, Profile
from .checks import check_like_x
from .dense import DenseOperator, Linear, Multiply, Projection, Run
from .examples import Data
from .gates import ACTIVATIONS, GATES, check_activation
from .linear_problem import LinearProblem, Residual, main_geometries
from .operator import Case, Prepared, define

_FINISHES = {activation: f"GateOther<{gate}>" for activation, gate in GATES.items()}


def finished_by(activation: str, problem: LinearProblem, stride: int) -> LinearProblem:
    return replace(problem, residual=Residual(stride, 1.0, _FINISHES[activation]))


@dataclass(eq=False)
class ActivatedLinear(DenseOperator):
    """`activation(linear(x)) * factor`."""

    name, matrices, products = "_activated_linear", ("packed",), 2
    # Its product is the kernel that `doctor` checks for `linear`.
    in_doctor = False

    packed: Tensor
    format: str
    factor: Tensor
    activation: str
    bias: Tensor | None = None

    @property
    def parts(self) -> Sequence[Projection]:
        return [Projection(self.packed, self.format, self.bias)]

    def check(self) -> Allocation:
        result = Linear(self.x, *self.parts[0]).check()
        check_like_x(self.x, self.factor, "factor", result.shape)
        check_activation(self.activation)
        return result

    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        return ACTIVATIONS[self.activation](multiply(x, self.parts)).mul_(self.factor)

    def prepare(self) -> Prepared:
        (problem,), operands, biases = self.prepare_parts()
        rows = activation_rows(self.factor, wide=False)
        return finished_by(self.activation, problem, rows.stride), [*operands, rows.tensor, *biases]

    @classmethod
    def example(cls, problem: LinearProblem, geometry: Geometry) -> Self:
        assert problem.residual is not None
        plain = Linear.example(problem, geometry)
        factor = Data(problem.dtype).normal(*plain.check().shape)
        activation = next(a for a, finish in _FINISHES.items() if finish == problem.residual.finish)
        return cls(plain.x, plain.packed, plain.format, factor, activation, plain.bias)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        plain = Linear.typical(cls.typical_product(format, dtype), 1)
        problem = finished_by("gelu_tanh", plain, plain.rows)
        yield Case("activated", problem, main_geometries(format, profile)["mat-vec"])


activated_linear = define(ActivatedLinear)
