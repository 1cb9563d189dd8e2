"""Which expert is in which slot of a pool, and which to give up. See _measure/eviction.py."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np

# In calls of the expert's own layer, so that its place in the cycle of layers does not count.
_HALF_LIFE = 16
# An array, which NumPy need not convert at each use.
_DECAY = np.array(0.5 ** (1 / _HALF_LIFE))

# Each expert's slot, within one layer.
Placing = dict[int, int]


class Directory:
    """Experts go by a key that numbers them across the pool's layers.

    `_holders` alone says what a slot holds, so an interruption anywhere leaves it true. A token's
    few experts are handled in plain Python, which beats NumPy once the weights have been through
    the processor's caches.
    """

    def __init__(self, experts_by_layer: Sequence[int], slots: int) -> None:
        *self._first_keys, self._nobody = accumulate(experts_by_layer, initial=0)
        self._holders = np.full(slots, self._nobody, np.intp)
        self._last_slots = [0] * self._nobody
        # Kept for absent experts too. Empty slots go first.
        self._scores = np.append(np.zeros(self._nobody), -1.0)
        self._layer_scores = np.split(self._scores[:-1], self._first_keys[1:])

    def note_use(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        """By the share of tokens that chose each expert, so a prompt counts as one token."""
        own = self._layer_scores[layer]
        scores = np.multiply(own, _DECAY, own).data
        for expert, count in counts.items():
            scores[expert] += count / tokens

    def find(self, layer: int, experts: Iterable[int]) -> Placing:
        """Those that are here."""
        first, holders, last = self._first_keys[layer], self._holders.data, self._last_slots
        return {e: slot for e in experts if holders[slot := last[first + e]] == first + e}

    def vacate(self, count: int, busy: Iterable[int]) -> list[int]:
        scores = self._scores[self._holders]
        for slot in busy:
            scores[slot] = np.inf
        slots = []
        for _ in range(count):
            slots.append(slot := int(scores.argmin()))
            scores[slot] = np.inf
            self._holders[slot] = self._nobody
        return slots

    def settle(self, layer: int, placing: Placing) -> None:
        for expert, slot in placing.items():
            key = self._first_keys[layer] + expert
            self._last_slots[key] = slot
            self._holders[slot] = key
