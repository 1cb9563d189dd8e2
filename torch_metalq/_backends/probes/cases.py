"""What a probe is, and what probes are made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._formats import Format
from ..._formats.samples import random_packed
from ..._plan import (
    GROUP_VALUES,
    Geometry,
    MatVec,
    Tiled,
)
from ..reference import ReferenceBackend

CPU = torch.device("cpu")
# The numeric contract.
MAT_VEC_BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_TILED_BOUNDS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
CPU_BOUND = 1e-2


@dataclass(frozen=True)
class Probe:
    # The name of a backend's method.
    op: str
    arguments: tuple[object, ...]
    expected: torch.Tensor
    bound: float
    cpu_bound: float
    # For an op that writes to its arguments: from its result and those, what `expected` is of.
    observe: Callable[[torch.Tensor, Any], torch.Tensor] | None = None


class Data:
    def __init__(self) -> None:
        self._generator = torch.Generator(CPU).manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device=CPU)

    def weight(self, format: Format, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Packed rows, and their exact values."""
        packed = random_packed(format, shape, CPU, self._generator)
        return packed, ReferenceBackend().dequantize(packed, format, torch.float32).double()


def width_of(groups: int, format: Format, wide: bool) -> int:
    step = max(format.block_size, GROUP_VALUES)
    return math.ceil(groups * GROUP_VALUES / step) * step - (0 if wide else 3)


def groups_for(geometry: Geometry) -> int:
    # Every simdgroup that shares K has work, and the first has a ragged second round.
    return 32 * geometry.sharers + 5 if isinstance(geometry, MatVec) else 13


def bound_of(geometry: Geometry, dtype: torch.dtype) -> float:
    return (_TILED_BOUNDS if isinstance(geometry, Tiled) else MAT_VEC_BOUNDS)[dtype]
