"""The C++ kernels.

Loading them registers them with the dispatcher, so only the call that loads them comes this way.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.native_libraries import load_cpu_kernels
from .._formats import CODEBOOK_NAMES, Format, codebook
from .interface import Experts, Norm, PackedCache, Projection, Scoring


def _matrices(parts: Sequence[Projection]) -> list[object]:
    return [argument for part in parts for argument in (part.packed, part.format.name)]


def _biases_and_norm(parts: Sequence[Projection], norm: Norm | None) -> list[object]:
    return [*(part.bias for part in parts), *(norm or ())]


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self.instruction_set = load_cpu_kernels({name: codebook(name) for name in CODEBOOK_NAMES})

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor:
        y: Tensor = torch.ops.metalq.linear(x, packed, format.name, bias)
        return y

    def dequantize(self, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        rows: Tensor = torch.ops.metalq.dequantize(packed, format.name, dtype)
        return rows

    def embedding(self, ids: Tensor, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        rows: Tensor = torch.ops.metalq.embedding(ids, packed, format.name, dtype)
        return rows

    def grouped_linear(
        self, x: Tensor, ids: Tensor, packed: Tensor, format: Format, bias: Tensor | None
    ) -> Tensor:
        y: Tensor = torch.ops.metalq.grouped_linear(x, ids, packed, format.name, bias)
        return y

    def moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        named = (part.name if isinstance(part, Format) else part for part in experts)
        y: Tensor = torch.ops.metalq.moe(x, ids, weights, *named)
        return y

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def grouped_wave(
        self, out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, part: Projection
    ) -> Tensor:
        weight = (part.packed, part.format.name, part.bias)
        nothing: Tensor = torch.ops.metalq._grouped_wave(out, x, ids, slots, *weight)
        return nothing

    def moe_wave(
        self,
        results: Tensor,
        x: Tensor,
        ids: Tensor,
        slots: Tensor,
        experts: Experts,
        all_tokens: int,
    ) -> Tensor:
        named = (part.name if isinstance(part, Format) else part for part in experts)
        nothing: Tensor = torch.ops.metalq._moe_wave(results, x, ids, slots, *named, all_tokens)
        return nothing

    def moe_combine(
        self, results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> Tensor:
        y: Tensor = torch.ops.metalq._moe_combine(results, ids, weights, experts, dtype)
        return y

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor:
        y: Tensor = torch.ops.metalq.qkv_linear(
            x, *_matrices(parts), *_biases_and_norm(parts, norm)
        )
        return y

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor:
        y: Tensor = torch.ops.metalq.gated_linear(
            x, *_matrices(parts), activation, *_biases_and_norm(parts, norm)
        )
        return y

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor:
        y: Tensor = torch.ops.metalq.residual_linear(
            x, *_matrices([part]), residual, part.bias, scale
        )
        return y

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        y: Tensor = torch.ops.metalq.rms_norm(x, *norm)
        return y

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y: Tensor = torch.ops.metalq.rotary(x, cos, sin)
        return y

    def kv_append(
        self, cache: PackedCache, keys: Tensor, values: Tensor, keep: Tensor | None
    ) -> Tensor:
        length: Tensor = torch.ops.metalq._kv_append(*cache, keys, values, keep)
        return length

    def kv_attention(
        self, cache: PackedCache, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> Tensor:
        y: Tensor = torch.ops.metalq._kv_attention(*cache, queries, sinks, *scoring)
        return y

    def kv_read(self, rows: Tensor, centroids: Tensor | None) -> Tensor:
        sums: Tensor = torch.ops.metalq._kv_read(rows, centroids)
        return sums
