"""Gradients for activations and biases. A packed weight has none."""

from typing import Any

import torch

from .._formats import find_format

# The most weights that a backward pass holds decoded at once.
_CHUNK_VALUES = 1 << 24


def save_for_linear_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, packed, ctx.format, _ = inputs
    ctx.save_for_backward(packed)


def linear_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (packed,) = ctx.saved_tensors
    # The dispatcher leaves out a bias that is None.
    needs_x, _, _, *needs_bias = ctx.needs_input_grad
    grad_x = grad_bias = None
    if needs_x:
        width = find_format(ctx.format).row_width(packed.shape[1])
        step = max(1, _CHUNK_VALUES // width)
        total = grad.new_zeros((*grad.shape[:-1], width), dtype=torch.float32)
        for rows, grads in zip(packed.split(step), grad.split(step, dim=-1), strict=True):
            total = total + grads @ torch.ops.metalq.dequantize(rows, ctx.format, grad.dtype)
        grad_x = total.to(grad.dtype)
    if any(needs_bias):
        grad_bias = grad.sum_to_size(packed.shape[0])
    return grad_x, None, None, grad_bias
