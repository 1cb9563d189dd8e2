"""One small expression over strided tensors, in one launch. expression.py has its language."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count, cycle
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._base.text import dtype_name
from .._formats import Format
from .._plan.launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .examples import CPU, Data
from .expression import (
    CASTS,
    DTYPES,
    MOST_INPUTS,
    MOST_WORDS,
    Node,
    cast,
    compute,
    evaluate,
    literal_of,
    parse,
)
from .expression_errors import Estimate, applied, estimate
from .operator import Case, Operator, Prepared, define

MOST_DIMENSIONS = 4

# The leaves of an expression whose other words all take three values.
_MOST_LITERALS = 2 * MOST_WORDS // 3
_THREADS = 128
# A reduction computes several terms before it combines them, so that their loads overlap.
_MOST_TERMS_AT_ONCE = 8
_MOST_WORDS_AT_ONCE = 96
_TYPES = METAL_TYPES | {torch.bool: "uchar"}
# The word that combines two terms.
_REDUCTIONS = {"sum": "add", "max": "max"}

_EXAMPLE_SHAPE = (2, 3, 5, 7)
_EXAMPLE_TERMS = 11
_EXAMPLE_ROWS = 5


class Operand(NamedTuple):
    dtype: torch.dtype
    # For the output's dimensions.
    strides: tuple[int, ...]
    term_stride: int = 0
    # The dimension that `take` selects along.
    rows: int = 0
    row_stride: int = 0

    @property
    def params(self) -> tuple[int, ...]:
        return (*_inner_first(self.strides, 0), self.term_stride, self.rows, self.row_stride)


def _inner_first(numbers: tuple[int, ...], padding: int) -> tuple[int, ...]:
    return numbers[::-1] + (padding,) * (MOST_DIMENSIONS - len(numbers))


@dataclass(frozen=True)
class ElementwiseProblem(Problem):
    """The operands are the output and then the inputs."""

    expression: str
    reduction: str
    shape: tuple[int, ...]
    terms: int
    out: Operand
    inputs: tuple[Operand, ...]

    @property
    def tree(self) -> Node:
        return parse(self.expression, tuple(x.dtype.is_floating_point for x in self.inputs))

    def _type_of(self, node: Node, literals: Iterator[int]) -> str:
        """As shaders/expression.h names it."""
        arguments = [self._type_of(operand, literals) for operand in node.operands]
        name = "".join(map(str.capitalize, node.word.split("_")))
        if node.word == "literal":
            name, arguments = "Real" if node.is_float else "Integer", [str(next(literals))]
        elif node.word in ("x", "take"):
            name = "Load" if node.word == "x" else "Take"
            arguments[:0] = str(node.number), _TYPES[self.inputs[int(node.number)].dtype]
        elif node.word in CASTS:
            name, arguments = "Cast", [_TYPES[CASTS[node.word]], *arguments]
        return f"{name}<{', '.join(arguments)}>"

    def _kernel(self) -> Kernel:
        words = len(self.expression.split(" "))
        at_once = min(_MOST_TERMS_AT_ONCE, _MOST_WORDS_AT_ONCE // words)
        reduction = f"Reduced<{self.reduction.capitalize()}Of, {at_once}>"
        arguments = (
            _TYPES[self.out.dtype],
            reduction if self.reduction else "Single",
            self._type_of(self.tree, count()),
        )
        return Kernel("elementwise", arguments, _THREADS)

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        elements, absent = math.prod(self.shape), MOST_INPUTS - len(self.inputs)
        operands = (self.out, *self.inputs, *(Operand(self.out.dtype, ()),) * absent)
        literals = [
            float_param(node.number) if node.is_float else int(node.number)
            for node in self.tree.walk()
            if node.word == "literal"
        ]
        launch = Launch(
            self._kernel(),
            divide_up(elements, _THREADS),
            # Every buffer must be bound, so the output stands in for an absent input.
            (*range(1 + len(self.inputs)), *(0,) * absent),
            (
                *(elements, self.terms, *_inner_first(self.shape, 1)),
                *(number for operand in operands for number in operand.params),
                *(*literals, *(0,) * (_MOST_LITERALS - len(literals))),
            ),
        )
        return Plan((Allocation((0,), self.out.dtype),), (launch,) if elements else ())


def _with_tame_literals(expression: str) -> str:
    """The same form, with numbers on the scale of the example's inputs."""
    tame = {int: cycle(("2", "1", "3")), float: cycle(("2.0", "0.75", "1.25", "3.0", "0.5"))}
    return " ".join(
        word if (literal := literal_of(word)) is None else next(tame[type(literal)])
        for word in expression.split(" ")
    )


def _example_input(data: Data, problem: ElementwiseProblem, number: int) -> Tensor:
    dtype, is_taken = problem.inputs[number].dtype, number in problem.tree.inputs("take")
    terms = (_EXAMPLE_TERMS,) if problem.reduction else ()
    x = data.normal(_EXAMPLE_ROWS, *_EXAMPLE_SHAPE, *terms)
    # Some values tie, and some sums have no term outside the domain of a root or a logarithm.
    x[:, :, 0] = (2 * x[:, :, 0]).round() / 2
    x[:, 0] = x[:, 0].abs() + 0.5
    if not dtype.is_floating_point:
        x = x > 0.75 if dtype == torch.bool else 2 * x
    x = (x if is_taken else x[0]).to(dtype)
    # Inputs differ in their strides.
    dim = number % x.dim()
    return x.movedim(dim, -1).contiguous().movedim(-1, dim)


@dataclass(eq=False)
class Elementwise(Operator):
    """Each input has the output's shape, with a first dimension more if `take` selects along it,
    and a last one more if there is a reduction. The output may be the same view as an input, and
    must not otherwise overlap one.
    """

    name, writes, in_doctor = "_elementwise", ("out",), False

    out: Tensor
    expression: str
    reduction: str
    x0: Tensor | None = None
    x1: Tensor | None = None
    x2: Tensor | None = None
    x3: Tensor | None = None
    x4: Tensor | None = None
    x5: Tensor | None = None
    x6: Tensor | None = None
    x7: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in self.arguments[-MOST_INPUTS:] if x is not None]

    @property
    def tree(self) -> Node:
        return parse(self.expression, tuple(x.is_floating_point() for x in self.inputs))

    @property
    def _terms(self) -> tuple[int, ...]:
        """The size of the reduced dimension, if there is one."""
        return tuple(self.inputs[0].shape[-1:]) if self.reduction else ()

    def _check_tensors(self) -> None:
        out, inputs = self.out, self.inputs
        if any(x is None for x in self.arguments[-MOST_INPUTS:][: len(inputs)]):
            raise ValueError("the inputs must run from x0 on, with no gaps")
        for what, tensor in (("out", out), *((f"x{i}", x) for i, x in enumerate(inputs))):
            if tensor.dtype not in DTYPES:
                raise TypeError(f"{what} must be one of {', '.join(CASTS)}, got {tensor.dtype}")
            if tensor.device != out.device:
                raise ValueError(f"{what} is on {tensor.device} but out is on {out.device}")
        if out.dim() > MOST_DIMENSIONS or out.numel() >= 2**31:
            raise ValueError(
                f"out must have at most {MOST_DIMENSIONS} dimensions and under 2**31 elements, "
                f"got {list(out.shape)}"
            )
        if out.numel() and any(
            n > 1 and not s for n, s in zip(out.shape, out.stride(), strict=True)
        ):
            raise ValueError(f"out's elements must not overlap, got strides {list(out.stride())}")

    def check(self) -> Allocation:
        self._check_tensors()
        if self.reduction and self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be '', 'sum' or 'max', got {self.reduction!r}")
        if self.reduction and not (self.inputs and self._terms and 0 < self._terms[0] < 2**31):
            raise ValueError("a reduction needs an x0 whose last dimension is 1 to 2**31 - 1 long")
        taken, shape = self.tree.inputs("take"), [*self.out.shape, *self._terms]
        for i, x in enumerate(self.inputs):
            if i not in taken and list(x.shape) != shape:
                raise ValueError(f"x{i} must have shape {shape}, got {list(x.shape)}")
            if i in taken and not (x.dim() and x.shape[0] and list(x.shape[1:]) == shape):
                raise ValueError(
                    f"take{i} needs x{i} to have one or more rows of shape {shape}, "
                    f"got {list(x.shape)}"
                )
        return Allocation((0,), self.out.dtype)

    def reference(self) -> Tensor:
        """In float32 whatever the arguments, since a value's range is part of the language."""
        value = evaluate(self.tree, self.inputs, self.out.device)
        if self.reduction:
            # In the kernels' order, for which alone `outcome` knows the error.
            terms = value.expand(*self.out.shape, *self._terms).unbind(-1)
            value = reduce(partial(compute, _REDUCTIONS[self.reduction]), terms)
        self.out.copy_(cast(value, self.out.dtype))
        return self.out.new_empty(0)

    def prepare(self) -> Prepared:
        out, taken = self.out, self.tree.inputs("take")

        def operand(number: int, x: Tensor) -> Operand:
            strides = x.stride()[number in taken :]
            rows = (x.shape[0], x.stride(0)) if number in taken else ()
            term_stride = strides[-1] if self.reduction else 0
            return Operand(x.dtype, strides[: out.dim()], term_stride, *rows)

        problem = ElementwiseProblem(
            self.expression,
            self.reduction,
            tuple(out.shape),
            math.prod(self._terms),
            Operand(out.dtype, out.stride()),
            tuple(operand(number, x) for number, x in enumerate(self.inputs)),
        )
        return problem, [out, *self.inputs]

    def outcome(self, result: Tensor) -> Tensor:
        """Which elements are within their own error of the right value."""
        found = estimate(self.tree, self.inputs)
        if self.reduction:
            parts = (part.expand(*self.out.shape, *self._terms).unbind(-1) for part in found)
            found = reduce(partial(applied, _REDUCTIONS[self.reduction]), map(Estimate, *parts))
        if self.out.dtype in DTYPES:
            found = applied(dtype_name(self.out.dtype), found)
        return found.admits(self.out).double()

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        return 0.0

    @classmethod
    def example(cls, problem: ElementwiseProblem, geometry: None) -> Self:
        data = Data()
        inputs = [_example_input(data, problem, number) for number in range(len(problem.inputs))]
        out = torch.empty(_EXAMPLE_SHAPE, dtype=problem.out.dtype, device=CPU)
        call = cls(out, _with_tame_literals(problem.expression), problem.reduction, *inputs)
        # Each element starts far from its answer.
        call.reference()
        out.copy_(7 * (out.float().abs() < 1))
        return call

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        x = Operand(dtype, (1,))
        yield Case("elementwise", ElementwiseProblem("x0 silu x1 mul", "", (64,), 1, x, (x, x)))


elementwise = define(Elementwise)
