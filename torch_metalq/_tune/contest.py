"""Decides whether any geometry beats the planner's own by more than noise."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._plan import Geometry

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
