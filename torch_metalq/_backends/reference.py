"""The ops without our kernels: slow, but they run on any device. Also the last resort."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format, decode, row_chunks
from .._plan import chunk_tokens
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


def _entries_by_slot(
    out: Tensor, ids: Tensor, slots: Tensor, count: int
) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Likewise for a wave, with each expert's slot. On a GPU, a bad slot makes its rows NaN."""
    table = slots.tolist()
    for expert, slot in enumerate(table):
        if ids.is_cpu and not -1 <= slot < count:
            raise IndexError(
                f"slot {slot} of expert {expert} is out of range for a buffer of {count} slots"
            )
    for expert, token, choice in entries_by_expert(ids, len(table)):
        if 0 <= table[expert] < count:
            yield expert, table[expert], token, choice
        elif table[expert] != -1:
            out[token, choice] = torch.nan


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
        if ids.numel() == 0:
            return x.new_zeros(x.shape)
        count, hidden, _ = experts.down.shape
        # As waves cut a prompt, since a matmul's bits depend on how many rows it has.
        values = experts.gate_up.shape[1] // 2 + hidden
        step = chunk_tokens(len(ids), ids.shape[1], values * torch.float32.itemsize)
        sums = []
        for rows, chosen, weight in zip(
            x.split(step), ids.split(step), weights.split(step), strict=True
        ):
            results = x.new_empty(*chosen.shape, hidden, dtype=torch.float32)
            self.moe_wave(results, rows, chosen, torch.arange(count, device="cpu"), experts, len(x))
            sums.append(self.moe_combine(results, chosen, weight, count, x.dtype))
        return torch.cat(sums)

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def grouped_wave(
        self, out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, part: Projection
    ) -> Tensor:
        for expert, slot, token, choice in _entries_by_slot(out, ids, slots, len(part.packed)):
            rows = x[token] if x.dim() == 2 else x[token, choice]
            own_bias = None if part.bias is None else part.bias[expert]
            out[token, choice] = self.linear(rows, part.packed[slot], part.format, own_bias)
        return x.new_empty(0)

    def moe_wave(
        self,
        results: Tensor,
        x: Tensor,
        ids: Tensor,
        slots: Tensor,
        experts: Experts,
        all_tokens: int,
    ) -> Tensor:
        gate_up, gate_up_format, down, down_format, activation = experts
        for _, slot, token, choice in _entries_by_slot(results, ids, slots, len(down)):
            both = self.linear(x[token].float(), gate_up[slot], gate_up_format, None)
            result = self.linear(apply_gate(both, activation), down[slot], down_format, None)
            results[token, choice] = result.to(results.dtype)
        return x.new_empty(0)

    def moe_combine(
        self, results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> Tensor:
        terms = results.float() * weights.float()[..., None]
        terms.masked_fill_(((ids < 0) | (ids >= experts))[..., None], 0)
        return sum(terms.unbind(1), start=terms.new_zeros(len(ids), terms.shape[2])).to(dtype)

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
