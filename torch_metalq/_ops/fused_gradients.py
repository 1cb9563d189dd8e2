"""Gradients of the fused operators. What a fusion did not keep is computed again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .gradients import gate_backward, through_transposed

_Gradients = tuple[Tensor | None, ...]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = {i: value for i, value in enumerate(inputs) if not isinstance(value, Tensor)}
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _inputs(ctx: Any) -> list[Any]:
    return [ctx.settings.get(i, tensor) for i, tensor in enumerate(ctx.saved_tensors)]


def _through_norm(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, one_plus: bool
) -> tuple[Tensor, Tensor]:
    """For x and for the weight."""
    values, grad = x.float(), grad.float()
    factor = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = values * factor
    grad_unit = grad * (weight.float() + one_plus)
    grad_x = factor * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * unit).sum_to_size(weight.shape).to(x.dtype)


def norm_backward(ctx: Any, grad: Tensor) -> _Gradients:
    return *_through_norm(grad, *_inputs(ctx)), None, None


def _through_projections(
    grads: Sequence[Tensor], x: Tensor, matrices: Sequence[Any], rest: Sequence[Any]
) -> tuple[Tensor, _Gradients]:
    """For x, and for `rest`, which is the biases and then the norm's three arguments."""
    *biases, weight, eps, one_plus = rest
    products = zip(grads, matrices[::2], matrices[1::2], strict=True)
    grad_x = torch.stack([through_transposed(*product) for product in products]).sum(0)
    grad_weight = None
    if weight is not None:
        grad_x, grad_weight = _through_norm(grad_x, x, weight, eps, one_plus)
    grad_biases = (
        None if bias is None else grad.sum_to_size(bias.shape)
        for grad, bias in zip(grads, biases, strict=True)
    )
    return grad_x, (*grad_biases, grad_weight, None, None)


def qkv_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, *inputs = _inputs(ctx)
    matrices, rest = inputs[:6], inputs[6:]
    grads = grad.split([packed.shape[0] for packed in matrices[::2]], dim=-1)
    grad_x, grad_rest = _through_projections(grads, x, matrices, rest)
    return grad_x, *[None] * 6, *grad_rest


def gated_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, gate, gate_format, up, up_format, activation, *rest = _inputs(ctx)
    matrices = (gate, gate_format, up, up_format)
    both = torch.ops.metalq.qkv_linear(x, *matrices, up[:0], up_format, *rest[:2], None, *rest[2:])
    grads = gate_backward(grad, both, activation).tensor_split(2, dim=-1)
    grad_x, grad_rest = _through_projections(grads, x, matrices, rest)
    return grad_x, *[None] * 5, *grad_rest


def save_for_residual_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.format, _, bias, ctx.scale = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(packed)


def residual_backward(ctx: Any, grad: Tensor) -> _Gradients:
    (packed,) = ctx.saved_tensors
    scaled = grad * ctx.scale
    grad_x = through_transposed(scaled, packed, ctx.format) if ctx.needs_input_grad[0] else None
    grad_bias = scaled.sum_to_size(packed.shape[0]) if ctx.has_bias else None
    return grad_x, None, None, grad, grad_bias, None


def rotary_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, cos, sin = _inputs(ctx)
    size = cos.shape[-1]
    # The transpose is a rotation too, by sines that have changed halves and sign.
    grad_x = torch.ops.metalq.rotary(grad, cos, -sin.roll(size // 2, dims=-1))
    if not any(ctx.needs_input_grad[1:]):
        return grad_x, None, None
    first, second = x[..., :size].chunk(2, dim=-1)
    factors = (x[..., :size], torch.cat([-second, first], dim=-1))
    return grad_x, *((grad[..., :size] * f).sum(1).sum_to_size(cos.shape) for f in factors)
