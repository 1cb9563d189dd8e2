"""Float weights to packed bytes, in bounded memory."""

from collections.abc import Iterator

import torch

from .codecs import ENCODERS
from .table import Format, find_format

# A chunk's temporaries stay in the CPU's cache; a GPU wants fewer, larger launches.
_CPU_CHUNK_VALUES = 1 << 18
_GPU_CHUNK_VALUES = 1 << 24


def row_chunks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows small enough to hold in float."""
    values = _CPU_CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
    step = max(1, values // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def check_encodable(weight: torch.Tensor, format: Format, name: str = "the weight") -> None:
    """Raise unless `format` can hold every value of `weight`."""
    if not weight.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {weight.dtype}")
    if weight.dim() == 0:
        raise ValueError(f"{name} must have shape [..., rows, K], got a scalar")
    format.row_bytes(weight.shape[-1])
    if weight.numel() == 0 or weight.is_meta:
        return
    # Both reductions pass a NaN on, and neither needs a temporary of the weight's size.
    weight = weight.detach()
    largest = torch.maximum(weight.amax(), -weight.amin())
    if not largest.isfinite():
        raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantised")
    if largest.item() > format._largest:
        raise ValueError(
            f"{name} holds a value of magnitude {largest.item():.4g}, "
            f"but {format.name} reaches only {format._largest:.4g}"
        )


def _encode_into(packed: torch.Tensor, weight: torch.Tensor, format: Format) -> None:
    if weight.dim() > 2 and not weight.is_contiguous():
        # Flattening it would copy the whole stack.
        for target, part in zip(packed, weight, strict=True):
            _encode_into(target, part, format)
        return
    rows, out = weight.reshape(-1, weight.shape[-1]), packed.view(-1, packed.shape[-1])
    for chunk in row_chunks(len(rows), rows.shape[1], weight.device):
        values = rows[chunk].float().contiguous().view(-1, format.block_size)
        out[chunk] = ENCODERS[format.name](values).view(-1, out.shape[1])


def encode(weight: torch.Tensor, format: Format) -> torch.Tensor:
    """Pack a weight that has passed `check_encodable`."""
    row_bytes = format.row_bytes(weight.shape[-1])
    packed = torch.empty(*weight.shape[:-1], row_bytes, dtype=torch.uint8, device=weight.device)
    if not weight.is_meta:
        _encode_into(packed, weight.detach(), format)
    return packed


def quantize(weight: torch.Tensor, format: str) -> torch.Tensor:
    """Pack a float `[..., rows, K]` weight into GGML blocks: uint8 `[..., rows, row_bytes]`."""
    found = find_format(format)
    check_encodable(weight, found)
    return encode(weight, found)
