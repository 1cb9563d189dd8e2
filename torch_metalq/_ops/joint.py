"""Several matrices that multiply the same x, after a norm or none: Q, K and V, or a gate and up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.launch import Allocation
from .._plan.operands import dense
from .._plan.problem import Product
from .._plan.profiles import Geometry, MatVecInTurn, Profile
from .dense import (
    DenseOperator,
    Multiply,
    Projection,
    Run,
    example_projection,
    example_rows,
    through_transposed,
)
from .examples import Data, groups_for, width_of
from .gates import ACTIVATIONS, TYPICAL_ACTIVATION, check_activation, gate_backward
from .joint_problem import JointProblem
from .linear_problem import LinearProblem, main_geometries
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, RmsNorm
from .operator import Case, Needs, Prepared, define


class _Joint(DenseOperator):
    """Each matrix `m` has the arguments `m`, `m_format` and `m_bias`. The norm's come last."""

    if TYPE_CHECKING:
        norm_weight: Tensor | None
        norm_eps: float
        norm_one_plus: bool

    @property
    def parts(self) -> Sequence[Projection]:
        named = vars(self)
        return [
            Projection(named[m], named[f"{m}_format"], named[f"{m}_bias"]) for m in self.matrices
        ]

    def _norm(self, x: Tensor) -> RmsNorm | None:
        weight = self.norm_weight
        return None if weight is None else RmsNorm(x, weight, self.norm_eps, self.norm_one_plus)

    def _check(self, rows: int) -> Allocation:
        if norm := self._norm(self.x):
            norm.check()
        return Allocation((*self.x.shape[:-1], rows), self.x.dtype)

    def _check_parts(self) -> None:
        for name, part in zip(self.matrices, self.parts, strict=True):
            try:
                part.check(self.x)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None

    def _normalized(self, x: Tensor, run: Run) -> Tensor:
        return run(norm) if (norm := self._norm(x)) else x

    def _prepare(self, activation: str | None) -> Prepared:
        problems, operands, biases = self.prepare_parts()
        if self.norm_weight is None:
            return JointProblem(problems, activation, None), operands + biases
        problem = JointProblem(problems, activation, NormKind(self.norm_eps, self.norm_one_plus))
        return problem, [*operands, *biases, dense(self.norm_weight, problems[0].wide)]

    def _through_parts(self, grads: Sequence[Tensor], needs: Needs) -> dict[str, Tensor]:
        found, terms = {}, []
        for name, (packed, format, _), grad in zip(self.matrices, self.parts, grads, strict=True):
            terms.append(through_transposed(grad, packed, format))
            if (bias := f"{name}_bias") in needs:
                found[bias] = grad.sum_to_size(needs[bias])
        found["x"] = torch.stack(terms).sum(0)
        if norm := self._norm(self.x):
            through = norm.gradient(found["x"], needs)
            found |= {"x": through["x"], "norm_weight": through["weight"]}
        return found

    @classmethod
    def example(cls, problem: JointProblem, geometry: Geometry) -> Self:
        data, parts, most = Data(problem.dtype), problem.parts, example_rows(geometry)
        width = max(width_of(groups_for(geometry), part.format, part.wide) for part in parts)
        x = 2 * data.normal(geometry.tokens + 1, width)
        named: dict[str, Any] = {"x": x, "norm_eps": EXAMPLE_EPS}
        sizes = (most, most) if problem.activation else (most, 5, 19, 7)[: len(parts)]
        for name, part, rows in zip(cls.matrices, parts, sizes, strict=True):
            projection = example_projection(data, part.format, rows if part.rows else 0, width)
            named |= zip((name, f"{name}_format", f"{name}_bias"), projection, strict=True)
        if problem.activation:
            named["activation"] = problem.activation
        if problem.norm:
            named |= {"norm_weight": data.normal(width), "norm_one_plus": problem.norm.one_plus}
        return cls(**named)

    @classmethod
    def typical(cls, product: Product, tokens: int) -> JointProblem:
        parts = tuple(LinearProblem.typical(m, product.dtype, tokens) for m in product.matrices)
        return JointProblem(parts, TYPICAL_ACTIVATION if len(parts) == 2 else None, TYPICAL_NORM)

    @classmethod
    def _case(cls, label: str, format: Format, dtype: torch.dtype, geometry: Geometry) -> Case:
        problem = cls.typical(cls.typical_product(format, dtype), geometry.tokens)
        return Case(label, problem, geometry)


class _SideBySide(_Joint):
    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        return multiply(self._normalized(x, run), self.parts)

    def prepare(self) -> Prepared:
        return self._prepare(None)


@dataclass(eq=False)
class QkvLinear(_SideBySide):
    """The three products, side by side."""

    name, tuned_as, matrices = "qkv_linear", "qkv", ("q", "k", "v")

    q: Tensor
    q_format: str
    k: Tensor
    k_format: str
    v: Tensor
    v_format: str
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        return self._check(self.q.shape[0] + self.k.shape[0] + self.v.shape[0])

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        grads = grad.split([part.packed.shape[0] for part in self.parts], dim=-1)
        return self._through_parts(grads, needs)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        geometries = main_geometries(format, profile)
        yield cls._case("QKV", format, dtype, geometries["mat-vec"])
        yield cls._case("prompt", format, dtype, geometries["split-K"])


@dataclass(eq=False)
class FourLinear(_SideBySide):
    """Four products side by side, as a gated delta net has. The last two have one format."""

    name, matrices = "_four_linear", (*QkvLinear.matrices, "w")
    # Its kernels are those that `doctor` checks for `qkv_linear`.
    in_doctor = False

    q: Tensor
    q_format: str
    k: Tensor
    k_format: str
    v: Tensor
    v_format: str
    w: Tensor
    w_format: str
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    w_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        if find_format(self.v_format) != find_format(self.w_format):
            raise ValueError(f"w must be in v's format, {self.v_format}, got {self.w_format}")
        return self._check(sum(part.packed.shape[0] for part in self.parts))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield cls._case("four", format, dtype, main_geometries(format, profile)["mat-vec"])
        # Only NVIDIA's profile asks for this, so it stands where `doctor` does not look.
        prepared = MatVecInTurn(tokens=2, rows=2, simdgroups=2, sharers=2, is_prepared=True)
        yield cls._case("prepared", find_format("q4_0"), dtype, prepared)


@dataclass(eq=False)
class GatedLinear(_Joint):
    """`activation(gate(x)) * up(x)`."""

    name, tuned_as, matrices = "gated_linear", "gated", ("gate", "up")
    products = 2

    gate: Tensor
    gate_format: str
    up: Tensor
    up_format: str
    activation: str = TYPICAL_ACTIVATION
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False

    def check(self) -> Allocation:
        self._check_parts()
        if self.gate.shape[0] != self.up.shape[0]:
            raise ValueError(f"gate has {self.gate.shape[0]} rows, but up has {self.up.shape[0]}")
        check_activation(self.activation)
        return self._check(self.gate.shape[0])

    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        x, (gate, up) = self._normalized(x, run), self.parts
        return ACTIVATIONS[self.activation](multiply(x, [gate])).mul_(multiply(x, [up]))

    def prepare(self) -> Prepared:
        return self._prepare(self.activation)

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        # The forward pass kept neither product, so both are computed again.
        both = qkv_linear(
            *(self.x, self.gate, self.gate_format, self.up, self.up_format),
            *(self.up[:0], self.up_format, self.gate_bias, self.up_bias, None),
            *(self.norm_weight, self.norm_eps, self.norm_one_plus),
        )
        grads = gate_backward(grad, both, self.activation).tensor_split(2, dim=-1)
        return self._through_parts(grads, needs)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield cls._case("gated", format, dtype, main_geometries(format, profile)["few-token"])


qkv_linear = define(QkvLinear)
four_linear = define(FourLinear)
gated_linear = define(GatedLinear)
