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

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor: ...

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor: ...

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor: ...

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor: ...
