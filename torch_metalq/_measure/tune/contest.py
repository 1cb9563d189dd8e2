"""Times geometries, and decides whether any beats the planner's own by more than noise.

Python is left out of the timings, since it would outlast a small kernel.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..._device import device_for
from ..._device.backends import ShaderBackend
from ..._device.device import Run
from ..._device.program import Call, scratch_for
from ..._plan.profiles import Geometry
from .workload import Calls

# Long beside the cost of waiting for a GPU.
_RUN_SECONDS = 0.003
_MOST_CALLS = 256
# Less of a gain might be noise, or an accident of this data.
_LEAST_SPEEDUP = 1.03
# One geometry serves a whole range, so it may not buy one end with the other.
_LEAST_SPEEDUP_AT_AN_END = 0.99
_FINALISTS = 3
_HEATS, _ROUNDS = 2, 7
# Calls this long are steadier, and cost more.
_SLOW_SECONDS, _SLOW_FINALISTS, _SLOW_HEATS, _SLOW_ROUNDS = 0.02, 2, 1, 4
# An idle GPU lowers its clock.
_WARM_UP_SECONDS = 0.04


class Clock:
    """For one product at one count of tokens. Every geometry makes as many calls as `usual`."""

    def __init__(self, backend: ShaderBackend, calls: Calls, usual: Geometry) -> None:
        self._backend, self._calls = backend, calls
        self._device = device_for(calls.expected.device)
        # Geometries share their result and scratch, which would otherwise add up.
        result = calls.call(calls.turns[0]).check()
        self._result = calls.expected.new_empty(result.shape, dtype=result.dtype)
        self._scratch: Tensor | None = None
        self._count = 1
        while True:
            self._runs = {usual: self._run_of(usual)}
            seconds = self.seconds(usual) * self._count
            if seconds >= _RUN_SECONDS / 2 or self._count == _MOST_CALLS:
                break
            self._count = min(_MOST_CALLS, math.ceil(self._count * _RUN_SECONDS / seconds))

    def _run_of(self, geometry: Geometry) -> Run:
        backend = replace(self._backend, geometry=geometry)
        instructions = [
            backend.instruction(
                Call(getattr(torch.ops.metalq, call.name).default, call.arguments, (self._result,))
            )
            for call in map(self._calls.call, self._calls.turns[: self._count])
        ]
        assert all(each.is_ours for each in instructions), "a leftover would ignore the geometry"
        self._scratch = scratch_for(instructions, self._scratch)
        run = backend.program(list(islice(cycle(instructions), self._count)), self._scratch)
        # A first run is slower.
        run()
        return run

    def seconds(self, geometry: Geometry) -> float:
        """A call."""
        if geometry not in self._runs:
            self._runs[geometry] = self._run_of(geometry)
        return self._device.seconds(self._runs[geometry]) / self._count


class End(NamedTuple):
    """One end of a range of tokens."""

    usual: Geometry
    seconds: Callable[[Geometry], float]


@dataclass(frozen=True)
class Contest:
    # None where the planner's own choice stands.
    winner: Geometry | None
    # At the last end.
    seconds_before: float
    seconds_after: float


def _rounds(
    ends: Sequence[End], entrants: Sequence[Geometry], count: int
) -> dict[Geometry | None, list[list[float]]]:
    """Seconds by entrant, end and round. They take turns, in a new order each round."""
    order: list[Geometry | None] = [None, *entrants]
    times: dict[Geometry | None, list[list[float]]] = {each: [[] for _ in ends] for each in order}
    for _ in range(count):
        for i, end in enumerate(ends):
            for entrant in order:
                times[entrant][i].append(end.seconds(entrant or end.usual))
        order.reverse()
    return times


def _speedup(usual: list[list[float]], other: list[list[float]]) -> float:
    """Over all ends, or 0 unless it shows in all but one round."""
    ratios = [[a / b for a, b in zip(*end, strict=True)] for end in zip(usual, other, strict=True)]
    by_round = sorted(map(statistics.geometric_mean, zip(*ratios, strict=True)))
    if by_round[1] <= 1 or min(map(statistics.median, ratios)) < _LEAST_SPEEDUP_AT_AN_END:
        return 0.0
    return statistics.median(by_round)


def hold_contest(
    ends: Sequence[End], candidates: Sequence[Geometry], is_sound: Callable[[Geometry], bool]
) -> Contest:
    last, start = ends[-1], time.perf_counter()
    is_slow = last.seconds(last.usual) > _SLOW_SECONDS
    while time.perf_counter() < start + _WARM_UP_SECONDS:
        last.seconds(last.usual)

    heats = _rounds(ends, candidates, _SLOW_HEATS if is_slow else _HEATS)
    best = {each: statistics.geometric_mean(map(min, times)) for each, times in heats.items()}
    finalists: list[Geometry] = []
    for candidate in sorted(candidates, key=best.__getitem__):
        is_full = len(finalists) == (_SLOW_FINALISTS if is_slow else _FINALISTS)
        if is_full or best[candidate] >= best[None]:
            break
        if is_sound(candidate):
            finalists.append(candidate)

    # Afresh, since the heats chose those that were lucky too.
    final = _rounds(ends, finalists, _SLOW_ROUNDS if is_slow else _ROUNDS) if finalists else heats
    speedups = {each: _speedup(final[None], final[each]) for each in finalists}
    winners = [each for each in finalists if speedups[each] >= _LEAST_SPEEDUP]
    winner = max(winners, key=speedups.__getitem__, default=None)
    return Contest(winner, *(statistics.median(final[each][-1]) for each in (None, winner)))
