"""Which expert is in which slot of a pool, and which to give up. See benchmarks/eviction.py."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

# In calls of the expert's own layer, so that its place in the cycle of layers does not count.
_HALF_LIFE = 16
_DECAY = 0.5 ** (1 / _HALF_LIFE)


class Directory:
    """Experts go by a key that numbers them across the pool's layers.

    `_holders` alone says what a slot holds. Each change to it is one assignment, so an
    interruption leaves it true.
    """

    def __init__(self, experts_by_layer: Sequence[int], slots: int) -> None:
        *self.first_keys, self._nobody = accumulate(experts_by_layer, initial=0)
        self._holders = np.full(slots, self._nobody, np.intp)
        self._last_slots = np.zeros(self._nobody, np.intp)
        # Kept for absent experts too. Empty slots go first.
        self._scores = np.append(np.zeros(self._nobody), -1.0)

    def note_use(self, first_key: int, shares: NDArray[np.float64]) -> None:
        """By the share of tokens that chose each expert, so a prompt counts as one token."""
        scores = self._scores[first_key : first_key + len(shares)]
        scores *= _DECAY
        scores += shares

    def find(self, keys: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """Each key's slot, and whether it is really there."""
        slots = self._last_slots[keys]
        return slots, self._holders[slots] == keys

    def vacate(self, count: int, busy: Indices) -> Indices:
        scores = self._scores[self._holders]
        scores[busy] = np.inf
        slots = scores.argpartition(count - 1)[:count]
        self._holders[slots] = self._nobody
        return slots

    def settle(self, keys: Indices, slots: Indices) -> None:
        self._last_slots[keys] = slots
        self._holders[slots] = keys
