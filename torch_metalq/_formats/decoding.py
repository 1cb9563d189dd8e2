"""Reading GGML's blocks without our kernels, mostly through the gguf package.

This is the reference that the kernels are checked against, and the way in for a type that has none.
"""

import warnings

import gguf
import numpy as np
import torch
from torch import Tensor

from .encoding import check_encodable, encode, row_chunks
from .table import BY_GGML_TYPE, FORMATS, TAIL_BYTES, Format, codebook

_TERNARY = (gguf.GGMLQuantizationType.TQ1_0, gguf.GGMLQuantizationType.TQ2_0)


def _decode_with_gguf(rows: Tensor, ggml_type: int) -> Tensor:
    if len(rows) == 0:
        size, size_in_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(ggml_type)]
        return rows.new_empty(0, rows.shape[1] // size_in_bytes * size, dtype=torch.float32)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(rows.cpu().numpy(), gguf.GGMLQuantizationType(ggml_type))
    return torch.from_numpy(values).to(rows.device)


def split_tails(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled rows' blocks, and float32 `[..., 2]`: their scales and input scales."""
    tails = rows[..., -TAIL_BYTES:].clone(memory_format=torch.contiguous_format)
    return rows[..., :-TAIL_BYTES], tails.view(torch.float32)


def _decode_scaled_nvfp4(rows: Tensor) -> Tensor:
    """The row's scale meets each block's first, so that kernels multiply by it once for sixteen."""
    body, tails = split_tails(rows.cpu())
    blocks = body.unflatten(1, (-1, FORMATS["nvfp4"].block_bytes))
    own = torch.from_numpy(gguf.quants.NVFP4.ue4m3_to_fp32(blocks[..., :4].numpy())).float()
    pairs = blocks[..., 4:].unflatten(2, (4, 8))
    levels = codebook("mxfp4").flatten()[torch.cat([pairs & 15, pairs >> 4], dim=3).int()]
    return (levels * (own * tails[:, :1, None])[..., None]).flatten(1).to(rows.device)


def decode(rows: Tensor, format: Format) -> Tensor:
    """uint8 [rows, row_bytes] to float32 [rows, K]."""
    if format._unscaled:
        return _decode_scaled_nvfp4(rows)
    # A copy, because a view of another dtype needs an aligned start.
    rows = rows.clone(memory_format=torch.contiguous_format)
    blocks = rows.view(-1, format.block_bytes)
    if format._dtype is not None:
        values = blocks.view(format._dtype).float()
    elif format._decode is not None:
        values = format._decode(blocks)
    else:
        return _decode_with_gguf(rows, format.ggml_type)
    return values.view(len(rows), format.row_width(rows.shape[1]))


def _decodable_type(ggml_type: int) -> gguf.GGMLQuantizationType:
    try:
        kind = gguf.GGMLQuantizationType(ggml_type)
    except ValueError:
        raise ValueError(f"ggml type {ggml_type} is unknown to the gguf package") from None
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if block_size == 1:
        raise ValueError(f"ggml's {kind.name} is not packed: view the bytes as that dtype")
    try:
        _decode_with_gguf(torch.zeros(1, block_bytes, dtype=torch.uint8, device="cpu"), kind)
    except NotImplementedError:
        raise ValueError(f"neither torch-metalq nor gguf can decode {kind.name}") from None
    return kind


def format_for(ggml_type: int) -> Format:
    """The type's own format, or the one that it is converted to."""
    if format := BY_GGML_TYPE.get(ggml_type):
        return format
    return FORMATS["q2_0" if _decodable_type(ggml_type) in _TERNARY else "q8_0"]


def _convert(blocks: Tensor, kind: gguf.GGMLQuantizationType, format: Format) -> Tensor:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if blocks.shape[-1] == 0 or blocks.shape[-1] % block_bytes:
        raise ValueError(
            f"a {kind.name} row is a positive multiple of {block_bytes} bytes long, "
            f"got {blocks.shape[-1]}"
        )
    width = blocks.shape[-1] // block_bytes * block_size
    rows = blocks.reshape(-1, blocks.shape[-1])
    packed = rows.new_empty(len(rows), format.row_bytes(width))
    for chunk in row_chunks(len(rows), width, torch.device("cpu")):
        values = _decode_with_gguf(rows[chunk].cpu().contiguous(), kind)
        check_encodable(values, format, f"the {kind.name} tensor")
        packed[chunk] = encode(values, format)
    return packed.view(*blocks.shape[:-1], packed.shape[-1])


def from_ggml(blocks: Tensor, ggml_type: int) -> tuple[Tensor, str]:
    """A packed weight and its format, from uint8 `[..., rows, row_bytes]` of any packed ggml type.

    One of `FORMATS` is returned as it is. Any other is converted, with a warning: TQ1_0 and TQ2_0
    to q2_0 without loss, and any that only a newer gguf package knows to q8_0.
    """
    if blocks.dtype != torch.uint8 or blocks.dim() == 0:
        raise TypeError(
            f"expected uint8 [..., rows, row_bytes], got {blocks.dtype} {list(blocks.shape)}"
        )
    format = format_for(ggml_type)
    if format.ggml_type == ggml_type:
        format.row_width(blocks.shape[-1])
        return blocks, format.name
    kind = gguf.GGMLQuantizationType(ggml_type)
    packed = _convert(blocks, kind, format)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    warnings.warn(
        f"no kernel reads {kind.name}, so it is converted to {format.name}, which takes "
        f"{format.bits_per_weight:g} bits a weight instead of {8 * block_bytes / block_size:.3g}",
        stacklevel=2,
    )
    return packed, format.name
