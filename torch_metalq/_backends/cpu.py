"""The C++ kernels.

Loading them registers them with the dispatcher, so only the call that loads them comes this way.
"""

import torch

from .._formats import Format
from .._native import load_cpu_kernels


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self.instruction_set = load_cpu_kernels()

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, format: Format, bias: torch.Tensor | None
    ) -> torch.Tensor:
        y: torch.Tensor = torch.ops.metalq.linear(x, packed, format.name, bias)
        return y

    def dequantize(self, packed: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
        rows: torch.Tensor = torch.ops.metalq.dequantize(packed, format.name, dtype)
        return rows

    def embedding(
        self, ids: torch.Tensor, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor:
        rows: torch.Tensor = torch.ops.metalq.embedding(ids, packed, format.name, dtype)
        return rows
