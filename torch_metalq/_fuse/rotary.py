"""The rotary operator, in the place of a model's function that is seen to compute the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._ops.checks import FLOAT_DTYPES
from .._ops.rotary import Rotary, rotary
from .probes import BATCH, TOKENS, agree, noise


@dataclass(frozen=True)
class Rotation:
    # The function that the operator equals. None if the model's is of another kind.
    confirmed: Callable[..., Any] | None = None
    # Whether that holds too where only part of each head is rotated.
    in_part: bool = False


def confirm_rotation(function: Callable[..., Any], in_part: bool) -> Rotation:
    q, k = noise(0, BATCH, 4, TOKENS, 16), noise(1, BATCH, 1, TOKENS, 16)
    # Only if it is needed: torch's first error pages in megabytes, to unwind its stack.
    for width in (16, 8, 4) if in_part else (16,):
        cos, sin = noise(2, BATCH, TOKENS, width), noise(3, BATCH, TOKENS, width)
        try:
            found = function(q.clone(), k.clone(), cos, sin)
        except RuntimeError:
            return Rotation()
        expected = (Rotary(x, cos, sin).reference() for x in (q, k))
        if not all(map(agree, found, expected)):
            return Rotation()
    return Rotation(function, in_part)


def _suits_the_operator(in_part: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    dtype, shape, angles = q.dtype, q.shape, cos.shape
    return (
        dtype == k.dtype == cos.dtype == sin.dtype
        and dtype in FLOAT_DTYPES
        and len(angles) == 3
        and angles[1] == shape[2]
        and (in_part or angles[2] == shape[3])
        and not (cos.requires_grad or sin.requires_grad)
    )


def rotate(
    rotation: Rotation, function: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> Any:
    """What `function(q, k, cos, sin)` gives."""
    if (
        # The compiler can merge a plain rotation with its neighbours.
        torch.compiler.is_compiling()
        or function is not rotation.confirmed
        or not _suits_the_operator(rotation.in_part, q, k, cos, sin)
    ):
        return function(q, k, cos, sin)
    return rotary(q, cos, sin), rotary(k, cos, sin)
