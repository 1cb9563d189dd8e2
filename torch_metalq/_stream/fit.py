"""Whether a model fits its device, and if not, which budget would let it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from .._base.text import format_bytes

# The rest is for caches, activations and the system. A Mac gives its GPU two thirds or more.
_SHARE_FOR_WEIGHTS = 0.6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "invalid buffer size")


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    other_weights: int
    experts: int
    least_budget: int

    def _advice(self, device: torch.device, tried: int) -> str:
        room = int(_SHARE_FOR_WEIGHTS * device_memory(device)) - self.other_weights
        budget = room if room < tried else tried // 2
        unit, size = ("GB", 10**9) if budget >= 4 * 10**9 else ("MB", 10**6)
        count = max(budget // size, -(-self.least_budget // size))
        return (
            f'Stream its experts from the file with expert_budget="{count}{unit}", or on the '
            f"command line --expert-budget {count}{unit}."
        )

    def _problem(self, held: int) -> str:
        total, experts = format_bytes(self.other_weights + held), format_bytes(held)
        return f"this model needs {total}, of which {experts} is for experts"

    def check(self, device: torch.device, budget: int | None) -> None:
        held = self.experts if budget is None else min(budget, self.experts)
        memory = device_memory(device)
        if self.other_weights + held <= memory:
            return
        can_help = self.other_weights + self.least_budget <= memory
        advice = self._advice(device, held) if can_help else "No expert budget would make it fit."
        raise torch.OutOfMemoryError(
            f"{self._problem(held)}, but {device.type} has {format_bytes(memory)}. {advice}"
        )

    @contextmanager
    def advising(self, device: torch.device) -> Iterator[None]:
        """Around loading it whole: others may be using the device too."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not is_known and not any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
                raise
            raise torch.OutOfMemoryError(
                f"{device.type} ran out of memory: {self._problem(self.experts)}. "
                f"{self._advice(device, self.experts)}"
            ) from error
