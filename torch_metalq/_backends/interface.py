"""What every backend offers."""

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
