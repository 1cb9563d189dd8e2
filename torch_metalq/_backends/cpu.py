"""The C++ kernels.

Loading them registers them with the dispatcher, so only the call that loads them comes this way.
"""

import torch
from torch import Tensor

from .._formats import CODEBOOK_NAMES, Format, codebook
from .._native import load_cpu_kernels
from .interface import Experts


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
