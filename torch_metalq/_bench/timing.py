"""Times calls on any device, with their data rotated past the cache."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

_ROUNDS = 9
_LEAST_ROUND_SECONDS = 0.005
# Past this a slow contender gets fewer rounds.
_MOST_SECONDS = 3.0


def _as_one_call(calls: Sequence[Call], device: torch.device) -> Call:
    def run() -> None:
        for call in calls:
            call()

    # Kernels are compiled and workspaces allocated here, outside any capture and any timing.
    run()
    if device.type != "cuda":
        return run
    # Replaying a graph leaves Python out, which would otherwise outlast these kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def seconds_per_call(calls: Sequence[Call], device: torch.device) -> float:
    """The median, over rounds that each make every call in turn."""
    module = torch.get_device_module(device)
    run = _as_one_call(calls, device)

    def timed(repeats: int) -> float:
        module.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        module.synchronize()
        return (time.perf_counter() - start) / repeats

    estimate = timed(1)
    repeats = int(_LEAST_ROUND_SECONDS / estimate) + 1
    rounds = max(3, min(_ROUNDS, int(_MOST_SECONDS / estimate)))
    return statistics.median(timed(repeats) for _ in range(rounds)) / len(calls)


def read_rate(device: torch.device, size: int) -> float:
    """Bytes a second: the better of two ways in which torch reads `size` bytes once."""
    matrix = torch.rand(max(1, size // (4 * 4096)), 4096, device=device)
    vector = torch.rand(4096, device=device)
    readers: list[Call] = [matrix.sum, lambda: matrix @ vector]
    return matrix.nbytes / min(seconds_per_call([reader], device) for reader in readers)
