"""Packed columns that lie in another order than the model's.

A GGUF file may store a matrix's columns with their heads reordered. Where a block spans several
heads, they cannot be put back without encoding them again, so the layer reorders its input instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Tiling(NamedTuple):
    """The model has heads group after group. Tiled, the first of each group come first."""

    groups: int
    heads_per_group: int

    @property
    def heads(self) -> int:
        return self.groups * self.heads_per_group

    def tile(self, values: Tensor, dim: int = -1) -> Tensor:
        dim %= values.dim()
        head = values.shape[dim] // self.heads
        grid = torch.unflatten(values, dim, (*self, head))
        return grid.transpose(dim, dim + 1).flatten(dim, dim + 2)

    def untile(self, values: Tensor, dim: int = -1) -> Tensor:
        return Tiling(self.heads_per_group, self.groups).tile(values, dim)
