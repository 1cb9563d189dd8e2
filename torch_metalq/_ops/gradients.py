"""Gradients for activations and biases. A packed weight has none."""

from typing import Any

import torch

from .._backends import ACTIVATIONS
from .._formats import find_format

# The most weights that a backward pass holds decoded at once.
_CHUNK_VALUES = 1 << 24


def through_transposed(grad: torch.Tensor, packed: torch.Tensor, format: str) -> torch.Tensor:
    """`grad @ weight`."""
    width = find_format(format).row_width(packed.shape[1])
    step = max(1, _CHUNK_VALUES // width)
    total = grad.new_zeros((*grad.shape[:-1], width), dtype=torch.float32)
    for rows, grads in zip(packed.split(step), grad.split(step, dim=-1), strict=True):
        total = total + grads @ torch.ops.metalq.dequantize(rows, format, grad.dtype)
    return total.to(grad.dtype)


def gate_backward(grad: torch.Tensor, gate_up: torch.Tensor, activation: str) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return torch.cat([grad_gate, grad * ACTIVATIONS[activation](gate)], dim=-1)


def save_for_linear_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, packed, ctx.format, _ = inputs
    ctx.save_for_backward(packed)


def linear_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (packed,) = ctx.saved_tensors
    # The dispatcher leaves out a bias that is None.
    needs_x, _, _, *needs_bias = ctx.needs_input_grad
    grad_x = through_transposed(grad, packed, ctx.format) if needs_x else None
    grad_bias = grad.sum_to_size(packed.shape[0]) if any(needs_bias) else None
    return grad_x, None, None, grad_bias
