"""The ops without our kernels: slow, but they run on any device. Also the last resort."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format, decode, row_chunks
from . import reference_cache
from .interface import Experts, Norm, Projection

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def apply_gate(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def entries_by_expert(ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, with the row and column of every id that names it. Waits for a GPU."""
    on_host = ids.cpu()
    for expert in on_host.unique().tolist():
        if 0 <= expert < experts:
            token, choice = (on_host == expert).nonzero().to(ids.device).unbind(1)
            yield expert, token, choice


class ReferenceBackend:
    name = "reference"

    kv_append = staticmethod(reference_cache.append)
    kv_attention = staticmethod(reference_cache.attention)
    kv_read = staticmethod(reference_cache.read)

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(packed))
        x = x.float()
        with torch.autocast(x.device.type, enabled=False):
            for chunk in row_chunks(len(packed), x.shape[-1], x.device):
                chunk_bias = None if bias is None else bias[chunk].float()
                y[..., chunk] = F.linear(x, decode(packed[chunk], format), chunk_bias)
        return y

    def dequantize(self, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        width = format.row_width(packed.shape[-1])
        out = packed.new_empty(*packed.shape[:-1], width, dtype=dtype)
        rows = packed.reshape(-1, packed.shape[-1])
        for chunk in row_chunks(len(rows), width, packed.device):
            out.view(-1, width)[chunk] = decode(rows[chunk], format)
        return out

    def embedding(self, ids: Tensor, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        unknown = (ids < 0) | (ids >= len(packed))
        # A GPU would have to be waited for, so there a bad id gives NaN instead.
        if ids.is_cpu and unknown.any():
            raise IndexError(
                f"id {ids[unknown][0].item()} is out of range for a table of {len(packed)} rows"
            )
        out = self.dequantize(packed[ids.masked_fill(unknown, 0)], format, dtype)
        return out.masked_fill_(unknown.unsqueeze(-1), torch.nan)

    def grouped_linear(
        self, x: Tensor, ids: Tensor, packed: Tensor, format: Format, bias: Tensor | None
    ) -> Tensor:
        y = x.new_zeros(*ids.shape, packed.shape[1])
        for expert, token, choice in entries_by_expert(ids, len(packed)):
            rows = x[token] if x.dim() == 2 else x[token, choice]
            own_bias = None if bias is None else bias[expert]
            y[token, choice] = self.linear(rows, packed[expert], format, own_bias)
        return y

    def moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        gate_up, gate_up_format, down, down_format, activation = experts
        total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
        # One choice at a time, so that no token is added to twice at once.
        for chosen, weight in zip(ids.unbind(1), weights.unbind(1), strict=True):
            for expert, token, _ in entries_by_expert(chosen[:, None], len(down)):
                both = self.linear(x[token].float(), gate_up[expert], gate_up_format, None)
                result = self.linear(apply_gate(both, activation), down[expert], down_format, None)
                total[token] += weight[token, None] * result
        return total.to(x.dtype)

    def _side_by_side(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor:
        x = self.rms_norm(x.float(), norm) if norm else x.float()
        return torch.cat([self.linear(x, *part) for part in parts], dim=-1)

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor:
        return self._side_by_side(x, parts, norm).to(x.dtype)

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor:
        return apply_gate(self._side_by_side(x, parts, norm), activation).to(x.dtype)

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor:
        return self.linear(x.float(), *part).mul_(scale).add_(residual).to(x.dtype)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        values = x.float()
        values = values * (values.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return (values * (norm.weight.float() + norm.one_plus)).to(x.dtype).contiguous()

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = x.clone(memory_format=torch.contiguous_format)
        values = x[..., : cos.shape[-1]].float()
        first, second = values.chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        y[..., : cos.shape[-1]] = values * cos[:, None] + turned * sin[:, None]
        return y
