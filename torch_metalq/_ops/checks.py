"""Checks that several operators share. They read only metadata, so fake tensors pass them too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._formats import Format, find_format

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Shaders count rows, tokens and a row's bytes in 32 bits. Offsets into a tensor are 64-bit.
_LARGEST_COUNT = 2**31 - 1


def check_float_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, got {dtype}")


def check_device(tensor: Tensor, what: str, packed: Tensor) -> None:
    if tensor.device != packed.device:
        raise ValueError(
            f"{what} is on {tensor.device} but the packed weight is on {packed.device}; "
            "move one with .to(device)"
        )


def check_layout(tensor: Tensor, what: str, dtype: torch.dtype, *shapes: Sequence[int]) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{what} must be {dtype}, got {tensor.dtype}")
    if not any(tensor.shape == tuple(shape) for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{what} must have shape {wanted}, got {list(tensor.shape)}")


def check_like_x(x: Tensor, tensor: Tensor, what: str, shape: Sequence[int]) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{what} is on {tensor.device} but x is on {x.device}")
    if tensor.dtype != x.dtype:
        raise TypeError(f"{what} must have x's dtype, {x.dtype}, got {tensor.dtype}")
    check_layout(tensor, what, x.dtype, shape)


def check_packed(packed: Tensor, format_name: str) -> tuple[Format, int]:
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


def check_matrix(packed: Tensor, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 2:
        raise ValueError(
            f"the packed weight must have shape [rows, row_bytes], got {list(packed.shape)}"
        )
    return check_packed(packed, format_name)


def check_bias(bias: Tensor | None, x: Tensor, packed: Tensor) -> None:
    if bias is not None:
        check_device(bias, "bias", packed)
        check_like_x(x, bias, "bias", packed.shape[:-1])


def check_ids(ids: Tensor, what: str, packed: Tensor) -> None:
    check_device(ids, what, packed)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{what} must be int32 or int64, got {ids.dtype}")


def check_state(x: Tensor, state: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    if state.device != x.device:
        raise ValueError(f"the state is on {state.device} but the input is on {x.device}")
    check_layout(state, "the state", dtype, shape)
    if not state.is_contiguous():
        raise ValueError("the state is written in place, so it must be contiguous")


def check_count(x: Tensor, count: Tensor | None) -> None:
    if count is None:
        return
    if count.device != x.device:
        raise ValueError(f"count is on {count.device} but the input is on {x.device}")
    check_layout(count, "count", torch.int64, (1,))


def check_head_parameters(x: Tensor, heads: int, **parameters: Tensor) -> None:
    """They share a float dtype, which may be wider than the input's."""
    dtype = next(iter(parameters.values())).dtype
    for name, parameter in parameters.items():
        if parameter.device != x.device:
            raise ValueError(f"{name} is on {parameter.device} but the input is on {x.device}")
        check_float_dtype(parameter.dtype, name)
        check_layout(parameter, name, dtype, (heads,))
