"""What every backend offers."""

from typing import Protocol

import torch

from .._formats import Format


class Backend(Protocol):
    """The ops, on arguments that have already been checked."""

    @property
    def name(self) -> str: ...

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, format: Format, bias: torch.Tensor | None
    ) -> torch.Tensor: ...

    def dequantize(
        self, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def embedding(
        self, ids: torch.Tensor, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor: ...
