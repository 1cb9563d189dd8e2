"""Tunes one case after another on a GPU: compiles its candidates, checks them, and times them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import torch

from ..._base.text import format_bytes
from ..._device import Device
from ..._device.backends import Outcome, ShaderBackend, Watched
from ..._device.candidates import candidates_for, own_geometry
from ..._device.runtime import Compiler, Runtime
from ..._device.tuned_file import Tuned
from ..._ops.operator import problem_of
from ..._plan.launch import Plan
from ..._plan.problem import Product, plan_for
from ..._plan.profiles import APPLE_TENSOR, Geometry
from .agenda import Case
from .contest import Clock, End, hold_contest
from .workload import Calls, Workload

# Of the device's memory, the most that one product's weights may take.
_MEMORY_SHARE = 1 / 6
# How many cases ahead to look for kernels to compile.
_LOOKAHEAD = 8


@dataclass(frozen=True)
class _Field:
    """A case's entrants."""

    metal4: str | None
    # By end of the range.
    usual: dict[int, Geometry]
    # At each end, of the candidates and of the planner's own.
    plans: dict[Geometry, list[Plan]]
    candidates: list[Geometry]


class Tuner:
    def __init__(self, backend: ShaderBackend, device: Device) -> None:
        self._backend, self._device = replace(backend, choose=None), device
        self._compiler = Compiler(cast(Runtime, backend.runtime))
        self._workload: Workload | None = None
        self._field = cache(self._find_field)
        # Why kernels were left out.
        self.faults: list[str] = []

    def obstacle(self, product: Product) -> str | None:
        room = min(int(_MEMORY_SHARE * self._device.memory()), self._device.largest_tensor)
        if product.nbytes <= room:
            return None
        return f"its weights take {format_bytes(product.nbytes)}, over {format_bytes(room)}"

    def _find_field(self, case: Case) -> _Field:
        problems = {tokens: problem_of(case.product, tokens) for tokens in case.tokens.ends}
        mode = self._device.metal4_mode(case.product)
        profile = APPLE_TENSOR[mode] if mode else self._backend.profile
        usual = {tokens: own_geometry(case.product, tokens, profile) for tokens in problems}
        offered = candidates_for(*case, profile)
        plans = {
            geometry: [
                plan_for(problem, self._backend.profile, geometry) for problem in problems.values()
            ]
            for geometry in (*usual.values(), *offered)
        }
        # Unlike geometries can make the same launches.
        seen, candidates = {tuple(plans[g][i].launches for i, g in enumerate(usual.values()))}, []
        for geometry in offered:
            if (launches := tuple(plan.launches for plan in plans[geometry])) not in seen:
                seen.add(launches)
                candidates.append(geometry)
        kept = {geometry: plans[geometry] for geometry in (*usual.values(), *candidates)}
        return _Field(mode, usual, kept, candidates)

    def _plans(self, cases: Iterable[Case]) -> Iterator[Plan]:
        for case in cases:
            for plans in self._field(case).plans.values():
                yield from plans

    def _workload_for(self, product: Product) -> Workload:
        if self._workload and self._workload.product != product:
            self._workload = None
        # So that no more than one product's weights and graphs are held.
        self._device.empty_cache()
        self._workload = self._workload or Workload(product, self._device.torch)
        return self._workload

    def _wrongness(self, product: Product, geometry: Geometry, calls: Calls) -> str:
        """What is wrong with its result at the real size; empty if nothing is."""
        problem, call = problem_of(product, len(calls.expected)), calls.call(calls.turns[0])
        if fault := self._device.fault(type(call), problem, geometry):
            return fault
        watched = Watched(self._backend.runtime)
        backend = replace(self._backend, runtime=watched, geometry=geometry)
        y, again = backend.run(call), backend.run(call)
        self._device.confirm_work()
        outcome = Outcome.of(y, calls.expected, call.bound(geometry), watched)
        names = ", ".join(dict.fromkeys(kernel.name for kernel in outcome.kernels))
        if not outcome.passed:
            return f"{names} gave {outcome}"
        return "" if torch.equal(y, again) else f"{names} gave other bits on a second run"

    def _passes(self, faults: Iterable[str]) -> bool:
        if (fault := next(filter(None, faults), None)) and fault not in self.faults:
            self.faults.append(fault)
        return not fault

    def tune(self, case: Case, later: Sequence[Case] = ()) -> Tuned | None:
        """None if the planner's own kernel is at fault, so that there is nothing to beat."""
        product, field = case.product, self._field(case)
        self._compiler.compile(self._plans([case]), self._plans(later[:_LOOKAHEAD]))
        compiled = [
            g for g in field.plans if self._passes(map(self._compiler.fault, field.plans[g]))
        ]
        workload = self._workload_for(product)
        calls = {tokens: workload.calls(tokens) for tokens in field.usual}
        for tokens, usual in field.usual.items():
            if usual not in compiled:
                return None
            if not self._passes([self._wrongness(product, usual, calls[tokens])]):
                return None

        def is_sound(geometry: Geometry) -> bool:
            return self._passes(self._wrongness(product, geometry, each) for each in calls.values())

        ends = [
            End(usual, Clock(self._backend, calls[tokens], usual).seconds)
            for tokens, usual in field.usual.items()
        ]
        contest = hold_contest(ends, [g for g in field.candidates if g in compiled], is_sound)
        return Tuned(contest.winner, field.metal4, contest.seconds_before, contest.seconds_after)
