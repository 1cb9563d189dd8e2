"""Packed rows in a format with shorter blocks, with their values changed as little as can be."""

import torch
from gguf.quants import Q4_K
from torch import Tensor

from .decoding import decode
from .encoding import check_encodable, encode, row_chunks
from .table import FORMATS, Format

_SHORT_BLOCK = 32
# Each 32 of their values have a scale and an offset, so the codes carry over as they are.
_SAME_CODES = {"q4_k": "q4_1", "q5_k": "q5_1"}


def narrowed_format(format: Format, run: int) -> Format:
    """One in which `run` values fill whole blocks."""
    if run % _SHORT_BLOCK:
        return FORMATS["f16" if format._fits_half else "bf16"]
    return FORMATS[_SAME_CODES.get(format.name, "q8_0")]


def _with_same_codes(blocks: Tensor, has_fifth_bits: bool) -> Tensor:
    """Only the scales and offsets are rounded, to float16."""
    scale, offset = blocks[:, :4].clone().view(torch.float16).float().split([1, 1], dim=1)
    scales, offsets = map(torch.from_numpy, Q4_K.get_scale_min(blocks[:, 4:16].numpy()))
    steps = torch.stack([scale * scales, -offset * offsets], dim=2)
    check_encodable(steps.flatten(1), FORMATS["f16"], "a block's scales")
    parts = [steps.half().view(torch.uint8)]
    if has_fifth_bits:
        places = torch.arange(8, dtype=torch.uint8, device="cpu")
        bits = (blocks[:, None, 16:48] >> places[:, None] & 1).view(-1, 8, 4, 8)
        parts.append((bits << places).sum(dim=3, dtype=torch.uint8))
    pairs = blocks[:, -128:].view(-1, 4, 32)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).view(-1, 8, 2, 16)
    return torch.cat([*parts, codes[:, :, 0] | codes[:, :, 1] << 4], dim=2)


def narrow(rows: Tensor, format: Format, narrowed: Format, name: str) -> Tensor:
    """uint8 `[rows, row_bytes]` on the CPU, in the format that `narrowed_format` gave."""
    width = format.row_width(rows.shape[1])
    packed = rows.new_empty(len(rows), narrowed.row_bytes(width))
    for chunk in row_chunks(len(rows), width, rows.device):
        if _SAME_CODES.get(format.name) == narrowed.name:
            blocks = rows[chunk].reshape(-1, format.block_bytes)
            packed[chunk] = _with_same_codes(blocks, format.name == "q5_k").view_as(packed[chunk])
        else:
            values = decode(rows[chunk], format)
            check_encodable(values, narrowed, name)
            packed[chunk] = encode(values, narrowed)
    return packed
