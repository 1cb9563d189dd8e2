"""Gradients through routed experts: for activations, biases and routing weights."""

from typing import Any

import torch
from torch import Tensor

from .._backends import apply_gate, entries_by_expert
from .._formats import find_format
from .gradients import gate_backward, through_transposed

_ops = torch.ops.metalq


def through_transposed_experts(grad: Tensor, ids: Tensor, packed: Tensor, format: str) -> Tensor:
    """[T, k, rows] -> [T, k, K]. It reads the ids on the host, so it is an op of its own."""
    out = fake_through_transposed_experts(grad, ids, packed, format).zero_()
    for expert, token, choice in entries_by_expert(ids, len(packed)):
        out[token, choice] = through_transposed(grad[token, choice], packed[expert], format)
    return out


def fake_through_transposed_experts(
    grad: Tensor, ids: Tensor, packed: Tensor, format: str
) -> Tensor:
    return grad.new_empty((*ids.shape, find_format(format).row_width(packed.shape[-1])))


def save_for_grouped_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, packed, ctx.format, _ = inputs
    ctx.x_is_shared = x.dim() == 2
    ctx.save_for_backward(ids, packed)


def grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, packed = ctx.saved_tensors
    # The dispatcher leaves out a bias that is None.
    needs_x, _, _, _, *needs_bias = ctx.needs_input_grad
    grad_x = grad_bias = None
    if needs_x:
        by_entry = _ops._through_transposed_experts(grad, ids, packed, ctx.format)
        grad_x = by_entry.sum(1) if ctx.x_is_shared else by_entry
    if any(needs_bias):
        chosen = ids.flatten() == torch.arange(len(packed), device=ids.device)[:, None]
        grad_bias = chosen.to(grad.dtype) @ grad.flatten(0, 1)
    return grad_x, None, None, None, grad_bias


def save_for_moe_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ids, weights, gate_up, ctx.gate_up_format, down, ctx.down_format, ctx.activation = inputs
    ctx.save_for_backward(x, ids, weights, gate_up, down)


def moe_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the gate again, so that nothing of the entries' size is kept from the forward."""
    x, ids, weights, gate_up, down = ctx.saved_tensors
    needs_x, _, needs_weights, *_ = ctx.needs_input_grad
    both = _ops.grouped_linear(x, ids, gate_up, ctx.gate_up_format)
    by_entry = grad[:, None].expand(-1, ids.shape[1], -1)
    unweighted = _ops._through_transposed_experts(by_entry, ids, down, ctx.down_format)
    grad_x = grad_weights = None
    if needs_weights:
        terms = unweighted.float() * apply_gate(both.float(), ctx.activation)
        grad_weights = terms.sum(-1).to(weights.dtype)
    if needs_x:
        grad_gated = (unweighted * weights[..., None]).to(x.dtype)
        grad_both = gate_backward(grad_gated, both, ctx.activation)
        grad_x = _ops._through_transposed_experts(grad_both, ids, gate_up, ctx.gate_up_format).sum(
            1
        )
    return grad_x, None, grad_weights, None, None, None, None, None
