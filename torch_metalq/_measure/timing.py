"""Rounds and medians, over the one clock that each `Device` has."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .._device import device_for
from .._device.device import Run

_ROUNDS = 9
_LEAST_ROUND_SECONDS = 0.005
# Past this a slow contender gets fewer rounds.
_MOST_SECONDS = 3.0


@contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    # CUDA graphs capture on the current device.
    with torch.inference_mode(), device_for(device).current():
        yield


def seconds_each(runs: Sequence[Run], device: torch.device) -> float:
    """The mean of one pass over the runs, with Python's cost included."""

    def run_all() -> None:
        for run in runs:
            run()

    return device_for(device).seconds(run_all) / len(runs)


def seconds_per_call(calls: Sequence[Run], device: torch.device) -> float:
    """The median, over rounds that each make every call in turn.

    Where the device can, they are replayed without Python, which would outlast a small kernel.
    """

    def call_all() -> None:
        for call in calls:
            call()

    # Earlier graphs leave their memory in the allocator's cache, which a capture cannot reclaim.
    device_for(device).empty_cache()
    run = device_for(device).replayable(call_all)
    estimate = seconds_each([run], device)
    repeats = int(_LEAST_ROUND_SECONDS / estimate) + 1
    rounds = max(3, min(_ROUNDS, int(_MOST_SECONDS / estimate)))
    times = (seconds_each([run] * repeats, device) for _ in range(rounds))
    return statistics.median(times) / len(calls)


def read_rate(device: torch.device, size: int) -> float:
    """Bytes a second: the better of two ways in which torch reads `size` bytes once."""
    matrix = torch.rand(max(1, size // (4 * 4096)), 4096, device=device)
    vector = torch.rand(4096, device=device)
    readers: list[Run] = [matrix.sum, lambda: matrix @ vector]
    return matrix.nbytes / min(seconds_per_call([reader], device) for reader in readers)


def token_rates(generate: Callable[[Run], None], prompt_tokens: int) -> tuple[float, float]:
    """Tokens a second of prefill and of decoding, by when each token reaches the host.

    Waiting for the device would stall an engine that works ahead, or that is not torch's.
    """
    times = [time.perf_counter()]
    generate(lambda: times.append(time.perf_counter()))
    return prompt_tokens / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Of each figure that the rounds give."""
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
