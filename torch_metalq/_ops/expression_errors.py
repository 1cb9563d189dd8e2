"""How far a right kernel may be from an expression's value, element by element.

No one bound is fair to every expression: a difference can cancel, and a comparison or a cast can
turn a last bit into a whole step. So an error is carried along with each value.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .examples import CPU
from .expression import Node, compute, held, value_of

_ROUNDED_ONCE = ("add", "sub", "mul")
_GELUS = ("gelu", "gelu_tanh")
_APPROXIMATED = (
    *("exp", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "silu", "softplus"),
    *("div", "pow", *_GELUS),
)
# Relative and absolute. A GPU may flush subnormals, and its functions are good to about 16 ulps.
_ROUNDING = (2.0**-22, 2.0**-120)
_APPROXIMATION = (2.0**-16, 2.0**-20)
# An operand with a larger error than this says nothing of the result.
_LARGEST_ERROR = 1 / 16


class Estimate(NamedTuple):
    value: Tensor
    # Infinite where any result is right.
    error: Tensor

    def admits(self, found: Tensor) -> Tensor:
        return _distance(held(found), self.value) <= self.error


def _distance(a: Tensor, b: Tensor) -> Tensor:
    gap = (a - b).float().abs().nan_to_num(torch.inf, torch.inf)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _extremes(operand: Estimate) -> list[Tensor]:
    """The ends of its range, and the whole number within it, where most words have their edges."""
    value, error = operand
    if not value.is_floating_point() or not error.any():
        return [value]
    low, high = value - error, value + error
    return [low, high, value.round().clamp(low, high)]


def _inherited_error(word: str, operands: Sequence[Estimate]) -> Tensor:
    if word in ("sin", "cos"):
        return operands[0].error
    # Two values may be equal wherever their order is in doubt.
    probes = ("lt", "gt") if word in ("eq", "ne") else (word,)
    gaps = []
    for probe in probes:
        centre = held(compute(probe, *(operand.value for operand in operands)))
        for corner in product(*map(_extremes, operands)):
            gaps.append(_distance(held(compute(probe, *corner)), centre))
    return reduce(torch.maximum, gaps)


def _own_error(word: str, operands: Sequence[Estimate], value: Tensor) -> Tensor:
    relative, absolute = _APPROXIMATION if word in _APPROXIMATED else _ROUNDING
    error = (relative * value.abs() + absolute).where(value.isfinite(), 0)
    if word in _ROUNDED_ONCE:
        is_exact = compute(word, *(operand.value.double() for operand in operands)) == value
        return error.masked_fill(is_exact & (operands[0].error + operands[1].error == 0), 0)
    if word in _GELUS:
        # Torch's own kernels disagree about infinities.
        return error.masked_fill(operands[0].value.isinf(), torch.inf)
    return error


def _with_doubts(value: Tensor, error: Tensor, operands: Sequence[Estimate]) -> Estimate:
    for operand in operands:
        scale = (
            operand.value.abs().nan_to_num(1, 1).clamp_min(1)
            if operand.value.is_floating_point()
            else 0
        )
        error = torch.where(operand.error > _LARGEST_ERROR * scale, torch.inf, error)
    return Estimate(value, error)


def applied(word: str, *operands: Estimate) -> Estimate:
    value = held(compute(word, *(operand.value for operand in operands)))
    error = _inherited_error(word, operands)
    if value.is_floating_point() and word in _ROUNDED_ONCE + _APPROXIMATED:
        error = error + _own_error(word, operands, value)
    return _with_doubts(value, error, operands)


def estimate(node: Node, inputs: Sequence[Tensor]) -> Estimate:
    """For inputs on the CPU."""
    operands = [estimate(operand, inputs) for operand in node.operands]
    if node.word not in ("x", "take", "literal"):
        return applied(node.word, *operands)
    value = value_of(node, [operand.value for operand in operands], inputs, CPU)
    return _with_doubts(value, torch.zeros_like(value, dtype=torch.float32), operands)
