"""The ops in plain PyTorch: slow, but they run on any device. Also the last resort."""

import torch
import torch.nn.functional as F

from .._formats import Format, row_chunks


def _decode(rows: torch.Tensor, format: Format) -> torch.Tensor:
    # A copy, because a view of another dtype needs an aligned start.
    blocks = rows.clone(memory_format=torch.contiguous_format).view(-1, format.block_bytes)
    return format._decode(blocks).view(len(rows), format.row_width(rows.shape[1]))


class ReferenceBackend:
    name = "reference"

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, format: Format, bias: torch.Tensor | None
    ) -> torch.Tensor:
        y = x.new_empty(*x.shape[:-1], len(packed))
        x = x.float()
        with torch.autocast(x.device.type, enabled=False):
            for chunk in row_chunks(len(packed), x.shape[-1], x.device):
                chunk_bias = None if bias is None else bias[chunk].float()
                y[..., chunk] = F.linear(x, _decode(packed[chunk], format), chunk_bias)
        return y

    def dequantize(self, packed: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
        width = format.row_width(packed.shape[-1])
        out = packed.new_empty(*packed.shape[:-1], width, dtype=dtype)
        rows = packed.reshape(-1, packed.shape[-1])
        for chunk in row_chunks(len(rows), width, packed.device):
            out.view(-1, width)[chunk] = _decode(rows[chunk], format)
        return out

    def embedding(
        self, ids: torch.Tensor, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor:
        unknown = (ids < 0) | (ids >= len(packed))
        # A GPU would have to be waited for, so there a bad id gives NaN instead.
        if ids.is_cpu and unknown.any():
            raise IndexError(
                f"id {ids[unknown][0].item()} is out of range for a table of {len(packed)} rows"
            )
        out = self.dequantize(packed[ids.masked_fill(unknown, 0)], format, dtype)
        return out.masked_fill_(unknown.unsqueeze(-1), torch.nan)
