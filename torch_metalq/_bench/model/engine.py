"""What the benchmark asks of anything that generates."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Footprint(NamedTuple):
    """None stands for what an engine does not show."""

    launches_per_token: float | None = None
    peak_bytes: int | None = None
    # Of streamed experts, over a round.
    hit_rate: float | None = None
    bytes_read: int | None = None


class Engine(Protocol):
    weights: str
    bytes_per_token: int

    def generate(self, prompt: list[int], count: int, on_token: Callable[[], None]) -> None:
        """Greedily, from an empty cache. `on_token` is called as each reaches the host."""

    def footprint(self, prompt: list[int], count: int) -> Footprint: ...
