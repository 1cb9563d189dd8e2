"""Prompt look-up: what followed the latest tokens when they came before."""

from array import array
from typing import Any

import torch

from ... import compat
from .drafter import Drafter

# transformers matches two, which in a text that is being copied often finds the wrong place.
_LONGEST_MATCH = 4
# What followed a single token is seldom right, and a search takes 5% of a small model's step.
_SHORTEST_MATCH = 2


class LookupDrafter(Drafter):
    is_free = True

    def __init__(self, config: Any) -> None:
        self.most = config.prompt_lookup_num_tokens
        longest = config.max_matching_ngram_size or _LONGEST_MATCH
        self._look_up, self._known = compat.prompt_lookup(self.most, longest), array("q")
        self._shortest = min(longest, _SHORTEST_MATCH)
        # Every run of that many tokens but the last.
        self._earlier: set[tuple[int, ...]] = set()

    def propose(self, tokens: list[int], count: int) -> list[int]:
        ends = range(max(self._shortest, len(self._known)), len(tokens))
        self._earlier.update(tuple(tokens[end - self._shortest : end]) for end in ends)
        self._known.extend(tokens[len(self._known) :])
        if tuple(tokens[-self._shortest :]) not in self._earlier:
            return []
        found = self._look_up(torch.frombuffer(self._known, dtype=torch.int64)[None])
        guesses: list[int] = found[0, len(tokens) : len(tokens) + count].tolist()
        return guesses
