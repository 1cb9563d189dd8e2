"""Gives one attention class's forward method the rotary operator, and changes nothing global."""

from collections.abc import Callable
from functools import cache
from inspect import unwrap
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .._ops.checks import FLOAT_DTYPES
from .._ops.rotary import rotary
from .probes import BATCH, TOKENS, agree, noise, probing, require

_NAME = "apply_rotary_pos_emb"


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, dim=-1)
    turned = x[..., :width] * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
    return torch.cat([turned, x[..., width:]], dim=-1)


def _confirm(function: Callable[..., Any], in_part: bool) -> None:
    q, k = noise(0, BATCH, 4, TOKENS, 16), noise(1, BATCH, 1, TOKENS, 16)
    # Only if it is needed: torch's first error pages in megabytes, to unwind its stack.
    for width in (16, 8, 4) if in_part else (16,):
        cos, sin = noise(2, BATCH, TOKENS, width), noise(3, BATCH, TOKENS, width)
        try:
            found = function(q.clone(), k.clone(), cos, sin)
        except RuntimeError:
            # Most cannot rotate part of a head, and so are never asked to.
            require(width < 16, "its rotary embedding is of another kind")
            continue
        for y, x in zip(found, (q, k), strict=True):
            require(agree(y, _rotated(x, cos, sin)), "its rotary embedding is of another kind")


def _suits_the_operator(in_part: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    dtype, shape, angles = q.dtype, q.shape, cos.shape
    return (
        dtype == k.dtype == cos.dtype == sin.dtype
        and dtype in FLOAT_DTYPES
        and len(shape) == 4
        and len(angles) == 3
        and angles[1] == shape[2] == k.shape[2]
        and (in_part or angles[2] == shape[3])
        and not (cos.requires_grad or sin.requires_grad)
    )


class _Overlay(dict[str, Any]):
    """Globals that follow a module's own, except in the names that they hold."""

    beneath: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.beneath[name]


def _with_globals(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy of the function, and of each decorator round it, in which `names` are rebound."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        require(any(cell.cell_contents is inner for cell in cells), "its forward is decorated")
        copied = CellType(_with_globals(inner, names))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = _Overlay(names, __name__=scope["__name__"], __builtins__=scope["__builtins__"])
        scope.beneath = function.__globals__
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@cache
def _with_operator(
    forward: Any, confirmed: Callable[..., Any], in_part: bool
) -> Callable[..., Any]:
    scope = unwrap(forward).__globals__

    def rotate(*args: Any, **kwargs: Any) -> Any:
        current = scope[_NAME]
        is_usual = current is confirmed and not kwargs and len(args) == 4
        if not is_usual or not _suits_the_operator(in_part, *args):
            return current(*args, **kwargs)
        q, k, cos, sin = args
        return rotary(q, cos, sin), rotary(k, cos, sin)

    return _with_globals(forward, {_NAME: rotate})


def with_fused_rotary(forward: Callable[..., Any], in_part: bool) -> Callable[..., Any]:
    """`in_part` is whether the model may rotate only part of each head."""
    with probing():
        body = unwrap(forward)
        require(_NAME in body.__code__.co_names, f"it does not call {_NAME}")
        _confirm(body.__globals__[_NAME], in_part)
        return _with_operator(forward, body.__globals__[_NAME], in_part)
