"""How well a model's expert budget is serving it."""

from dataclasses import dataclass

from torch import nn

from .._base.text import format_bytes
from .layer import find_store
from .pools import whole_bytes


@dataclass(frozen=True)
class StreamingReport:
    """An expert counts once for each call of its layer, however many tokens chose it."""

    # What all the experts would take in memory, and what their slots do take.
    expert_bytes: int
    arena_bytes: int
    hits: int
    misses: int
    bytes_read: int

    @property
    def hit_rate(self) -> float:
        """0 until the model has run."""
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.arena_bytes)} of {format_bytes(self.expert_bytes)} in memory, "
            f"{self.hit_rate:.1%} hit rate, {format_bytes(self.bytes_read)} read"
        )


def streaming_report(model: nn.Module, *, reset: bool = False) -> StreamingReport:
    """For a model with an `expert_budget`: since it was loaded, or since the last `reset`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if (store := find_store(model)) is None:
        raise ValueError("this model does not stream its experts; load it with an expert_budget")
    with store.lock:
        traffic = store.traffic
        counts = traffic.hits, traffic.misses, traffic.bytes_read
        if reset:
            traffic.hits = traffic.misses = traffic.bytes_read = 0
    return StreamingReport(whole_bytes(store.layers), store.arena_bytes, *counts)
