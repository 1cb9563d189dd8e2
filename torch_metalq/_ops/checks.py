"""Argument checks. They read only metadata, so real and fake kernels share them."""

from collections.abc import Sequence

import torch

from .._backends import Experts
from .._formats import Format, find_format
from .._plan import GATES

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MOST_EXPERTS = 1024
# Shaders count rows, tokens and a row's bytes in 32 bits. Offsets into a tensor are 64-bit.
_LARGEST_COUNT = 2**31 - 1


def check_float_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, got {dtype}")


def check_device(tensor: torch.Tensor, what: str, packed: torch.Tensor) -> None:
    if tensor.device != packed.device:
        raise ValueError(
            f"{what} is on {tensor.device} but the packed weight is on {packed.device}; "
            "move one with .to(device)"
        )


def check_packed(packed: torch.Tensor, format_name: str) -> tuple[Format, int]:
    """The format, and the values in a row."""
    format = find_format(format_name)
    if packed.dtype != torch.uint8:
        raise TypeError(
            f"a packed weight must be uint8, got {packed.dtype}; "
            f"make one with torch_metalq.quantize(weight, {format.name!r})"
        )
    if packed.dim() == 0:
        raise ValueError("a packed weight must have shape [..., row_bytes], got a scalar")
    if any(size > _LARGEST_COUNT for size in packed.shape):
        raise ValueError(f"a packed weight's sizes must be below 2**31, got {list(packed.shape)}")
    return format, format.row_width(packed.shape[-1])


def _check_matrix(packed: torch.Tensor, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 2:
        raise ValueError(
            f"the packed weight must have shape [rows, row_bytes], got {list(packed.shape)}"
        )
    return check_packed(packed, format_name)


def _check_bias(bias: torch.Tensor | None, x: torch.Tensor, packed: torch.Tensor) -> None:
    if bias is None:
        return
    check_device(bias, "bias", packed)
    if bias.dtype != x.dtype:
        raise TypeError(f"bias must have x's dtype, {x.dtype}, got {bias.dtype}")
    if bias.shape != packed.shape[:-1]:
        raise ValueError(f"bias must have shape {list(packed.shape[:-1])}, got {list(bias.shape)}")


def _check_ids(ids: torch.Tensor, what: str, packed: torch.Tensor) -> None:
    check_device(ids, what, packed)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{what} must be int32 or int64, got {ids.dtype}")


def check_linear(
    x: torch.Tensor, packed: torch.Tensor, format_name: str, bias: torch.Tensor | None
) -> Format:
    format, width = _check_matrix(packed, format_name)
    check_float_dtype(x.dtype, "x")
    check_device(x, "x", packed)
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(
            f"x has shape {list(x.shape)}, but the weight's rows hold K = {width} values "
            f"({packed.shape[1]} bytes of {format.name})"
        )
    _check_bias(bias, x, packed)
    return format


def check_dequantize(packed: torch.Tensor, format_name: str, dtype: torch.dtype) -> Format:
    check_float_dtype(dtype, "dtype")
    return check_packed(packed, format_name)[0]


def check_embedding(
    ids: torch.Tensor, packed: torch.Tensor, format_name: str, dtype: torch.dtype
) -> Format:
    format, _ = _check_matrix(packed, format_name)
    check_float_dtype(dtype, "dtype")
    _check_ids(ids, "ids", packed)
    return format


def _check_stack(packed: torch.Tensor, what: str, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 3:
        raise ValueError(
            f"{what} must have shape [experts, rows, row_bytes], got {list(packed.shape)}"
        )
    check_expert_count(packed.shape[0])
    return check_packed(packed, format_name)


def check_expert_count(experts: int) -> None:
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"there must be from 1 to {MOST_EXPERTS} experts, got {experts}")


def check_routed(x: torch.Tensor, ids: torch.Tensor, packed: torch.Tensor) -> None:
    check_float_dtype(x.dtype, "x")
    check_device(x, "x", packed)
    _check_ids(ids, "expert_ids", packed)
    if ids.dim() != 2:
        raise ValueError(f"expert_ids must have shape [tokens, k], got {list(ids.shape)}")


def check_grouped_linear(
    x: torch.Tensor,
    ids: torch.Tensor,
    packed: torch.Tensor,
    format_name: str,
    bias: torch.Tensor | None,
) -> Format:
    format, width = _check_stack(packed, "the packed weight", format_name)
    check_routed(x, ids, packed)
    tokens, top_k = ids.shape
    if x.shape != ((tokens, width) if x.dim() == 2 else (tokens, top_k, width)):
        raise ValueError(
            f"x must have shape [{tokens}, {width}] or [{tokens}, {top_k}, {width}], to match "
            f"expert_ids and the weight's K; got {list(x.shape)}"
        )
    _check_bias(bias, x, packed)
    return format


def check_moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    gate_up_format: str,
    down: torch.Tensor,
    down_format: str,
    activation: str = "silu",
) -> Experts:
    first, hidden = _check_stack(gate_up, "gate_up", gate_up_format)
    second, inner = _check_stack(down, "down", down_format)
    check_device(down, "down", gate_up)
    check_expert_shapes((*gate_up.shape[:2], hidden), (*down.shape[:2], inner))
    check_routed(x, ids, gate_up)
    if x.shape != (ids.shape[0], hidden):
        raise ValueError(
            f"x must have shape [{ids.shape[0]}, {hidden}], to match expert_ids and gate_up; "
            f"got {list(x.shape)}"
        )
    check_device(weights, "expert_weights", gate_up)
    check_routing_weights(weights, ids)
    check_activation(activation)
    return Experts(gate_up, first, down, second, activation)


def check_routing_weights(weights: torch.Tensor, ids: torch.Tensor) -> None:
    check_float_dtype(weights.dtype, "expert_weights")
    if weights.shape != ids.shape:
        raise ValueError(
            f"expert_weights must have expert_ids' shape, {list(ids.shape)}, "
            f"got {list(weights.shape)}"
        )


def check_expert_shapes(gate_up: Sequence[int], down: Sequence[int]) -> None:
    """The shapes count values, not bytes."""
    if len(down) != 3 or tuple(gate_up) != (down[0], 2 * down[2], down[1]):
        raise ValueError(
            "gate_up must hold [E, 2I, H] values and down [E, H, I]; "
            f"got {list(gate_up)} and {list(down)}"
        )


def check_activation(activation: str) -> None:
    if activation not in GATES:
        raise ValueError(
            f"unknown activation {activation!r}; the fused ones are {', '.join(GATES)}"
        )
