"""Launches that sort a chunk's entries into tiles of one expert each. See routing.h."""

from dataclasses import dataclass

import torch

from .launch import LANES, METAL_TYPES, Allocation, Kernel, Launch

_SIMDGROUPS = 4


@dataclass(frozen=True)
class Routing:
    entries: int
    experts: int
    id_dtype: torch.dtype
    height: int

    @property
    def most_tiles(self) -> int:
        """Enough for any ids: each expert in use pads its run by less than a tile."""
        return (self.entries + min(self.experts, self.entries) * (self.height - 1)) // self.height

    def allocations(self) -> tuple[Allocation, ...]:
        """The counts, the tiles and the slots."""
        shapes = ((self.experts,), (self.most_tiles, 2), (self.most_tiles, self.height))
        return tuple(Allocation(shape, torch.int32) for shape in shapes)

    def launches(self, ids: int, counts: int, first_entry: int = 0) -> list[Launch]:
        """`ids` and `counts` are operand numbers, and the tiles and slots follow the counts."""
        params = (self.entries, first_entry, self.experts, self.height, self.most_tiles)
        arguments = (METAL_TYPES[self.id_dtype], _SIMDGROUPS)
        operands = {"moe_count": (ids, counts), "moe_place": (ids, counts, counts + 1, counts + 2)}
        return [
            Launch(Kernel(family, arguments, _SIMDGROUPS * LANES), self.experts, buffers, params)
            for family, buffers in operands.items()
        ]
