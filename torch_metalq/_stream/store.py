"""What the streamed layers of one model share."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .arena import Arena, Traffic
from .heap import Trimmer
from .pools import plan_pools
from .stored import StoredLayer

# How much freed memory may gather while decoding, before it is given back.
_BUDGET_PER_SLACK_BYTE = 192
# With more, a growing cache of keys and values keeps faulting in the pages that were given back.
_LOOKS_PER_TOKEN = 2


class ExpertStore:
    def __init__(self, layers: Sequence[StoredLayer], top_k: int, budget: int) -> None:
        self.layers, self.top_k, self.budget = list(layers), top_k, budget
        self._plans = plan_pools(layers, top_k, budget)
        self.arena_bytes = sum(plan.nbytes for plan in self._plans)
        self.traffic = Traffic()
        self.heap = Trimmer(budget // _BUDGET_PER_SLACK_BYTE, len(layers) // _LOOKS_PER_TOKEN)
        # Held for the whole of a layer's call.
        self.lock = threading.Lock()
        self.device = torch.device("cpu")
        self._arena: Arena | None = None

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self._arena = None
            self.device = device

    def arena_on(self, device: torch.device) -> Arena:
        """Made at first use, so a model that is loaded and then moved never has two."""
        self.move_to(device)
        if self._arena is None:
            self._arena = Arena(self.layers, self._plans, device, self.traffic)
        return self._arena

    def __deepcopy__(self, memo: Any) -> "ExpertStore":
        twin = ExpertStore(self.layers, self.top_k, self.budget)
        twin.move_to(self.device)
        return twin
