"""Float weights to packed bytes, in bounded memory."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._base.native_build import NativeBuildError
from .._base.settings import fall_back
from .codecs import CASTS, ROUND_TO_NEAREST, Codec
from .importance import check_importance, relative_importance, wants_importance
from .native_encoder import NativeEncoder
from .table import Format, find_format

# A chunk's temporaries stay in the CPU's cache; a GPU wants fewer, larger launches.
_CPU_CHUNK_VALUES = 1 << 18
_GPU_CHUNK_VALUES = 1 << 24

# Fills uint8 [rows, row_bytes] from float [rows, K], given the importance of each column or None.
_RowEncoder = Callable[[Tensor, Tensor, Tensor | None], None]


def row_chunks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows small enough to hold in float."""
    values = _CPU_CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
    step = max(1, values // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def _largest_magnitude(weight: Tensor) -> Tensor:
    if weight.element_size() > 1:
        # Both reductions pass a NaN on, and neither needs a temporary of the weight's size.
        return torch.maximum(weight.amax(), -weight.amin())
    # The float8 types have no reductions.
    if weight.dim() > 2:
        return torch.stack([_largest_magnitude(part) for part in weight]).amax()
    rows = torch.atleast_2d(weight)
    chunks = row_chunks(len(rows), rows.shape[1], rows.device)
    return torch.stack([_largest_magnitude(rows[chunk].float()) for chunk in chunks]).amax()


def check_encodable(weight: Tensor, format: Format, name: str = "the weight") -> None:
    """Raise unless `format` can hold every value of `weight`."""
    if not weight.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {weight.dtype}")
    if weight.dim() == 0:
        raise ValueError(f"{name} must have shape [..., rows, K], got a scalar")
    format.row_bytes(weight.shape[-1])
    if weight.numel() == 0 or weight.is_meta:
        return
    largest = _largest_magnitude(weight.detach())
    if not largest.isfinite():
        raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantised")
    if largest.item() > format._largest:
        raise ValueError(
            f"{name} holds a value of magnitude {largest.item():.4g}, "
            f"but {format.name} reaches only {format._largest:.4g}"
        )


def _encode_with_codec(
    codec: Codec, format: Format, out: Tensor, rows: Tensor, _: Tensor | None
) -> None:
    for chunk in row_chunks(len(rows), rows.shape[1], rows.device):
        values = rows[chunk].float().contiguous().view(-1, format.block_size)
        out[chunk] = codec(values).view(-1, out.shape[1])


def _row_encoder(format: Format) -> _RowEncoder:
    if format.name in CASTS:
        return partial(_encode_with_codec, CASTS[format.name], format)
    try:
        return NativeEncoder(format)
    except NativeBuildError as error:
        if format.name not in ROUND_TO_NEAREST:
            raise NativeBuildError(f"encoding {format.name} needs native code: {error}") from error
        fall_back(
            f"its native encoders are unavailable: {error}",
            "plain rounding to encode q4_0 and q8_0 (less accurate, and blind to importance)",
        )
        return partial(_encode_with_codec, ROUND_TO_NEAREST[format.name], format)


def _encode_into(
    packed: Tensor, weight: Tensor, importance: Tensor | None, encoder: _RowEncoder
) -> None:
    if importance is not None and importance.dim() > 1:
        for target, part, its_importance in zip(packed, weight, importance, strict=True):
            _encode_into(target, part, its_importance, encoder)
    elif weight.dim() > 2 and not weight.is_contiguous():
        # Flattening it would copy the whole stack.
        for target, part in zip(packed, weight, strict=True):
            _encode_into(target, part, importance, encoder)
    else:
        encoder(packed.view(-1, packed.shape[-1]), weight.reshape(-1, weight.shape[-1]), importance)


def encode(weight: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    """Pack a weight that has passed `check_encodable`."""
    row_bytes = format.row_bytes(weight.shape[-1])
    if importance is not None:
        check_importance(importance, weight)
    packed = torch.empty(*weight.shape[:-1], row_bytes, dtype=torch.uint8, device=weight.device)
    if not weight.is_meta and weight.numel() > 0:
        relative = None if importance is None else relative_importance(importance)
        _encode_into(packed, weight.detach(), relative, _row_encoder(format))
    return packed


def quantize(weight: Tensor, format: str, importance: Tensor | None = None) -> Tensor:
    """Pack a float `[..., rows, K]` weight into GGML blocks: uint8 `[..., rows, row_bytes]`.

    `importance` is the mean squared activation of each column, as `[K]`, or as `[..., K]` with a
    row for each matrix of a stack. The encoder spends its precision where that is large.
    """
    found = find_format(format)
    check_encodable(weight, found)
    if importance is None and wants_importance(found) and not weight.is_meta:
        warnings.warn(
            f"{found.name} loses much of a model's quality without importance; pass the mean "
            "squared activation of each column as `importance`",
            stacklevel=2,
        )
    return encode(weight, found, importance)
