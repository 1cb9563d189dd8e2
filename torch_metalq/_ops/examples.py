"""What the operators' examples are made from."""

import math

import torch
from torch import Tensor

from .._formats import Format
from .._formats.samples import random_packed
from .._plan.launch import GROUP_VALUES
from .._plan.profiles import Geometry, MatVec

CPU = torch.device("cpu")


class Data:
    """The same random tensors each time, whatever torch's defaults, from a generator of its own."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype, self.generator = dtype, torch.Generator(CPU).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device=CPU)
        return values.to(self._dtype)

    def packed(self, format: Format, *shape: int) -> Tensor:
        return random_packed(format, shape, CPU, self.generator)


def width_of(groups: int, format: Format, wide: bool) -> int:
    step = max(format.block_size, GROUP_VALUES)
    return math.ceil(groups * GROUP_VALUES / step) * step - (0 if wide else 3)


def groups_for(geometry: Geometry) -> int:
    # Every simdgroup that shares K has work, and the first has a ragged second round.
    return 32 * geometry.sharers + 5 if isinstance(geometry, MatVec) else 13
