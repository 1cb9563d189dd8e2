"""The private operators that run a layer of experts a *wave* at a time.

A wave's matrices are `[slots, rows, row_bytes]`, and `slots`, int32 `[E]`, gives each expert's
slot, or -1. A wave writes the rows of its experts' entries, and no others. For any other slot the
CPU raises and a GPU writes NaN. The empty result is there so that a call can be replayed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import Experts, Projection, backend_for
from .._formats import Format
from .checks import (
    check_activation,
    check_device,
    check_expert_count,
    check_expert_shapes,
    check_float_dtype,
    check_packed,
    check_routed,
    check_routing_weights,
)
from .registry import define

# moe_combine.metal numbers its threads in 32 bits.
_MOST_COMBINED_VALUES = 2**31 - 1


def entry_dtype(x: Tensor) -> torch.dtype:
    """What `moe` keeps an entry's result in on x's device, until it combines them."""
    return backend_for(x.device).entry_dtype(x.dtype)


def _expect(tensor: Tensor, what: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{what} must be {dtype}, got {tensor.dtype}")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{what} must have shape {list(shape)}, got {list(tensor.shape)}")


def _check_in_place(tensor: Tensor, what: str, beside: Tensor) -> None:
    check_device(tensor, what, beside)
    if not tensor.is_contiguous():
        raise ValueError(f"{what} must be contiguous")


def _check_arena(packed: Tensor, what: str, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 3 or packed.shape[0] == 0:
        raise ValueError(
            f"{what} must have shape [slots, rows, row_bytes] and at least one slot, "
            f"got {list(packed.shape)}"
        )
    if packed.stride(2) != 1:
        raise ValueError(f"the bytes of each row of {what} must be adjacent")
    return check_packed(packed, format_name)


def _check_wave(out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, packed: Tensor) -> None:
    check_routed(x, ids, packed)
    _expect(slots, "the slot table", torch.int32, (slots.numel(),))
    check_expert_count(slots.numel())
    _check_in_place(slots, "the slot table", packed)
    _check_in_place(out, "the results", packed)


def _check_grouped(
    out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, packed: Tensor, name: str, bias: Any
) -> Projection:
    format, width = _check_arena(packed, "the packed weight", name)
    _check_wave(out, x, ids, slots, packed)
    _expect(x, "x", x.dtype, (ids.shape[0], width) if x.dim() == 2 else (*ids.shape, width))
    _expect(out, "the results", x.dtype, (*ids.shape, packed.shape[1]))
    if bias is not None:
        check_device(bias, "bias", packed)
        _expect(bias, "bias", x.dtype, (slots.shape[0], packed.shape[1]))
    return Projection(packed, format, bias)


def _grouped_wave(out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, *weight: Any) -> Tensor:
    part = _check_grouped(out, x, ids, slots, *weight)
    return backend_for(x.device).grouped_wave(out, x, ids, slots, part)


def _fake_grouped_wave(out: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    _check_grouped(out, x, *arguments)
    return x.new_empty(0)


def _check_moe(results: Tensor, x: Tensor, ids: Tensor, slots: Tensor, *rest: Any) -> Experts:
    gate_up, gate_up_format, down, down_format, activation, all_tokens = rest
    first, hidden = _check_arena(gate_up, "gate_up", gate_up_format)
    second, inner = _check_arena(down, "down", down_format)
    check_device(down, "down", gate_up)
    check_expert_shapes((*gate_up.shape[:2], hidden), (*down.shape[:2], inner))
    _check_wave(results, x, ids, slots, gate_up)
    _expect(x, "x", x.dtype, (ids.shape[0], hidden))
    _expect(results, "the results", results.dtype, (*ids.shape, hidden))
    check_activation(activation)
    if all_tokens < ids.shape[0]:
        raise ValueError(f"{ids.shape[0]} tokens cannot be a chunk of {all_tokens}")
    return Experts(gate_up, first, down, second, activation)


def _moe_wave(results: Tensor, x: Tensor, ids: Tensor, slots: Tensor, *rest: Any) -> Tensor:
    experts = _check_moe(results, x, ids, slots, *rest)
    _expect(results, "the results", entry_dtype(x), results.shape)
    return backend_for(x.device).moe_wave(results, x, ids, slots, experts, rest[-1])


def _fake_moe_wave(results: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    _check_moe(results, x, *arguments)
    return x.new_empty(0)


def _check_combine(
    results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
) -> None:
    check_float_dtype(dtype, "dtype")
    check_routed(results, ids, results)
    _check_in_place(results, "the results", results)
    _expect(results, "the results", results.dtype, (*ids.shape, *results.shape[-1:]))
    check_device(weights, "expert_weights", results)
    check_routing_weights(weights, ids)
    check_expert_count(experts)
    if results.numel() > _MOST_COMBINED_VALUES:
        raise ValueError(f"the results must be fewer than 2**31, got {list(results.shape)}")


def _combine(
    results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
) -> Tensor:
    _check_combine(results, ids, weights, experts, dtype)
    backend = backend_for(results.device)
    _expect(results, "the results", backend.entry_dtype(dtype), results.shape)
    return backend.moe_combine(results, ids, weights, experts, dtype)


def _fake_combine(results: Tensor, *arguments: Any) -> Tensor:
    _check_combine(results, *arguments)
    return results.new_empty((results.shape[0], results.shape[2]), dtype=arguments[-1])


_WAVE = "Tensor(a!) results, Tensor x, Tensor expert_ids, Tensor slots"

# `grouped_linear`, into [T, k, rows]. The bias is by expert, not by slot.
grouped_wave = define(
    f"_grouped_wave({_WAVE}, Tensor packed, str format, Tensor? bias)",
    *(_grouped_wave, _fake_grouped_wave),
)
# `moe` up to its weighted sum, into [T, k, H] of `entry_dtype`. Each entry gets the bits that it
# would get in a call of `moe` on `all_tokens`.
moe_wave = define(
    f"_moe_wave({_WAVE}, Tensor gate_up, str gate_up_format, Tensor down, str down_format, "
    "str activation, int all_tokens)",
    *(_moe_wave, _fake_moe_wave),
)
# That sum. A dropped entry's result may be anything.
moe_combine = define(
    "_moe_combine(Tensor results, Tensor expert_ids, Tensor expert_weights, int experts, "
    "ScalarType dtype)",
    *(_combine, _fake_combine),
)
