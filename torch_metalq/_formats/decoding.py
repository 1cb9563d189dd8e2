"""Decoding without any of our kernels: the last resort, and what the self-test checks against."""

from collections.abc import Callable

import gguf
import numpy as np
import torch
from torch import Tensor

from .table import Format


def _scale_of(blocks: Tensor) -> Tensor:
    scale = blocks[:, :2].clone(memory_format=torch.contiguous_format)
    return scale.view(torch.float16).float()


def _decode_q2_0(blocks: Tensor) -> Tensor:
    codes = torch.stack([blocks[:, 2:] >> shift & 3 for shift in (0, 2, 4, 6)], dim=2)
    return codes.flatten(1).float().sub_(1).mul_(_scale_of(blocks))


# These stay on their device. The gguf package, which lacks Q2_0, decodes the rest on the host.
_IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "q2_0": _decode_q2_0,
    "f16": lambda blocks: blocks.view(torch.float16).float(),
    "bf16": lambda blocks: blocks.view(torch.bfloat16).float(),
}


def decode_with_gguf(rows: Tensor, ggml_type: int) -> Tensor:
    if len(rows) == 0:
        size, size_in_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(ggml_type)]
        return rows.new_empty(0, rows.shape[1] // size_in_bytes * size, dtype=torch.float32)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(rows.cpu().numpy(), gguf.GGMLQuantizationType(ggml_type))
    return torch.from_numpy(values).to(rows.device)


def decode(rows: Tensor, format: Format) -> Tensor:
    """uint8 [rows, row_bytes] to float32 [rows, K]."""
    # A copy, because a view of another dtype needs an aligned start.
    rows = rows.clone(memory_format=torch.contiguous_format)
    if format.name not in _IN_TORCH:
        return decode_with_gguf(rows, format.ggml_type)
    values = _IN_TORCH[format.name](rows.view(-1, format.block_bytes))
    return values.view(len(rows), format.row_width(rows.shape[1]))
