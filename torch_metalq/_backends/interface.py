"""What every backend offers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._formats import Format


class Experts(NamedTuple):
    """A gated layer's packed `[E, 2I, H]` and `[E, H, I]`."""

    gate_up: Tensor
    gate_up_format: Format
    down: Tensor
    down_format: Format
    activation: str


class Projection(NamedTuple):
    packed: Tensor
    format: Format
    bias: Tensor | None = None


class Norm(NamedTuple):
    """An RMSNorm that multiplies by its weight, or by one plus its weight."""

    weight: Tensor
    eps: float
    one_plus: bool = False


class PackedCache(NamedTuple):
    """A layer's keys and values. Position p is in slot `p % capacity`.

    A vector is `scale * levels @ rotation[1]`, and a key is then `/ key_gain + key_mean`. A byte's
    level is `code - 128`. A nibble's is its centroid, and the low one comes first.
    """

    # uint8 [batch, heads, capacity, D or D / 2].
    key_codes: Tensor
    value_codes: Tensor
    # float32 [batch, heads, capacity, 2]: the key's, which is -1 for padding, and the value's.
    scales: Tensor
    # int64 [1]: how many positions have been appended.
    length: Tensor
    # float32, as is all that follows. [2, D, D].
    rotation: Tensor
    # [16], or [16, D].
    centroids: Tensor
    # [batch, heads, D].
    key_mean: Tensor
    key_gain: Tensor


class Scoring(NamedTuple):
    scale: float
    # How many positions a query sees, its own among them; 0 for all.
    window: int = 0
    # 0 for none.
    softcap: float = 0.0


class Backend(Protocol):
    """The ops, on arguments that have already been checked."""

    @property
    def name(self) -> str: ...

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor: ...

    def dequantize(self, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor: ...

    def embedding(
        self, ids: Tensor, packed: Tensor, format: Format, dtype: torch.dtype
    ) -> Tensor: ...

    def grouped_linear(
        self, x: Tensor, ids: Tensor, packed: Tensor, format: Format, bias: Tensor | None
    ) -> Tensor: ...

    def moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor: ...

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype: ...

    def grouped_wave(
        self, out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, part: Projection
    ) -> Tensor: ...

    def moe_wave(
        self,
        results: Tensor,
        x: Tensor,
        ids: Tensor,
        slots: Tensor,
        experts: Experts,
        all_tokens: int,
    ) -> Tensor: ...

    def moe_combine(
        self, results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> Tensor: ...

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor: ...

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor: ...

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor: ...

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor: ...

    def kv_append(
        self, cache: PackedCache, keys: Tensor, values: Tensor, keep: Tensor | None
    ) -> Tensor: ...

    def kv_attention(
        self, cache: PackedCache, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> Tensor: ...

    def kv_read(self, rows: Tensor, centroids: Tensor | None) -> Tensor: ...
