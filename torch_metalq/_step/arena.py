"""Gives each temporary its place in one buffer: the first gap that fits, while it lives."""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

from .._plan.launch import divide_up
from .tape import Buffer, Node, Ref

ALIGNMENT = 256


class Layout(NamedTuple):
    # The first byte of each temporary, by its number.
    offsets: dict[int, int]
    nbytes: int


def lay_out(nodes: Sequence[Node], buffers: Sequence[Buffer], output: Ref) -> Layout:
    """No node's outputs share memory with its inputs, and the output outlives the last node."""
    touched = [
        dict.fromkeys(r.buffer for r in (*n.reads, *n.outputs) if buffers[r.buffer].is_temporary)
        for n in nodes
    ]
    last_use = {number: index for index, numbers in enumerate(touched) for number in numbers}
    last_use[output.buffer] = len(nodes)

    offsets: dict[int, int] = {}
    # The start, end and last use of those that are alive, by address.
    alive: list[tuple[int, int, int]] = []
    total = ALIGNMENT
    for index, numbers in enumerate(touched):
        alive = [span for span in alive if span[2] >= index]
        for number in numbers:
            if number in offsets:
                continue
            size, start = divide_up(buffers[number].nbytes, ALIGNMENT) * ALIGNMENT, 0
            for taken_start, taken_end, _ in alive:
                if start + size <= taken_start:
                    break
                start = taken_end
            offsets[number], total = start, max(total, start + size)
            insort(alive, (start, start + size, last_use[number]))
    return Layout(offsets, total)
