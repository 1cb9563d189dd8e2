"""Argument checks. They read only metadata, so real and fake kernels share them."""

import torch

from .._formats import Format, find_format

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Shaders count rows, tokens and a row's bytes in 32 bits. Offsets into a tensor are 64-bit.
_LARGEST_COUNT = 2**31 - 1


def check_float_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, got {dtype}")


def _check_device(tensor: torch.Tensor, what: str, packed: torch.Tensor) -> None:
    if tensor.device != packed.device:
        raise ValueError(
            f"{what} is on {tensor.device} but the packed weight is on {packed.device}; "
            "move one with .to(device)"
        )


def _check_packed(packed: torch.Tensor, format_name: str) -> tuple[Format, int]:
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
    return _check_packed(packed, format_name)


def check_linear(
    x: torch.Tensor, packed: torch.Tensor, format_name: str, bias: torch.Tensor | None
) -> Format:
    format, width = _check_matrix(packed, format_name)
    check_float_dtype(x.dtype, "x")
    _check_device(x, "x", packed)
    if x.dim() == 0 or x.shape[-1] != width:
        raise ValueError(
            f"x has shape {list(x.shape)}, but the weight's rows hold K = {width} values "
            f"({packed.shape[1]} bytes of {format.name})"
        )
    if bias is not None:
        _check_device(bias, "bias", packed)
        if bias.dtype != x.dtype:
            raise TypeError(f"bias must have x's dtype, {x.dtype}, got {bias.dtype}")
        if bias.shape != packed.shape[:1]:
            raise ValueError(f"bias must have shape [{packed.shape[0]}], got {list(bias.shape)}")
    return format


def check_dequantize(packed: torch.Tensor, format_name: str, dtype: torch.dtype) -> Format:
    check_float_dtype(dtype, "dtype")
    return _check_packed(packed, format_name)[0]


def check_embedding(
    ids: torch.Tensor, packed: torch.Tensor, format_name: str, dtype: torch.dtype
) -> Format:
    format, _ = _check_matrix(packed, format_name)
    check_float_dtype(dtype, "dtype")
    _check_device(ids, "ids", packed)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    return format
