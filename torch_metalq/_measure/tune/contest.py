"""Times geometries, and decides whether any beats the planner's own by more than noise.

Python is left out of the timings, since it would outlast a small kernel.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor

from ..._device import device_for
from ..._device.backends import ShaderBackend
from ..._device.device import Run
from ..._plan.launch import Launch, Plan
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


@dataclass
class _Recorder:
    """A runtime that launches nothing."""

    launched: list[tuple[Plan, Sequence[Tensor]]] = field(default_factory=list)

    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        self.launched.append((plan, operands))


class Clock:
    """For one product at one count of tokens. Every geometry makes as many calls as `usual`."""

    def __init__(self, backend: ShaderBackend, calls: Calls, usual: Geometry) -> None:
        self._backend, self._calls = backend, calls
        self._device = device_for(calls.expected.device)
        # Geometries share their results and scratch, which would otherwise add up.
        self._made: dict[object, Tensor] = {}
        self._count = 1
        while True:
            self._runs = {usual: self._run_of(usual)}
            seconds = self.seconds(usual) * self._count
            if seconds >= _RUN_SECONDS / 2 or self._count == _MOST_CALLS:
                break
            self._count = min(_MOST_CALLS, math.ceil(self._count * _RUN_SECONDS / seconds))

    def _as_one_plan(self, plan: Plan, used: Sequence[Tensor], turns: list[list[Tensor]]) -> Run:
        inputs = len(used) - len(plan.allocations)
        made = [
            self._made.setdefault((i, allocation), tensor)
            for i, (allocation, tensor) in enumerate(
                zip(plan.allocations, used[inputs:], strict=True)
            )
        ]
        operands, launches = [*used[:inputs], *made], list[Launch]()
        numbers = [[id(tensor) for tensor in used].index(id(first)) for first in turns[0]]
        for turn in turns:
            moved = {number: len(operands) + i for i, number in enumerate(numbers)}
            operands += turn
            launches += (
                replace(launch, operands=tuple(moved.get(n, n) for n in launch.operands))
                for launch in plan.launches
            )
        return partial(self._backend.runtime.launch, Plan((), tuple(launches)), operands)

    def _run_of(self, geometry: Geometry) -> Run:
        calls, backend = self._calls, replace(self._backend, geometry=geometry)
        turns = list(islice(cycle(calls.turns), self._count))
        recorder = _Recorder()
        result = replace(backend, runtime=recorder).run(calls.call(turns[0]))

        def one_by_one() -> None:
            for turn in turns:
                backend.run(calls.call(turn))

        run: Run = one_by_one
        if len(recorder.launched) == 1:
            plan, used = recorder.launched[0]
            # Otherwise the call does more than its plan says.
            if {id(result), *map(id, turns[0])} <= set(map(id, used)):
                run = self._as_one_plan(plan, used, turns)
        # The tensors must outlive this, and `_made` and `_calls` do.
        run = self._device.replayable(run)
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
