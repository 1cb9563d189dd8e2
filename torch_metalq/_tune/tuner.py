"""Tunes one case after another on a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import torch
from torch import Tensor

from .._backends.metal_runtimes import MetalRuntime
from .._backends.probes.cases import bound_of
from .._backends.self_test import SelfTest
from .._backends.shader import Runtime, ShaderBackend
from .._base.text import format_bytes
from .._device import device_for
from .._plan import (
    APPLE_TENSOR,
    Geometry,
    Plan,
    Product,
    Tuned,
    candidates_for,
    own_geometry,
    plan_for,
    problem_of,
)
from .agenda import Case
from .clock import Clock
from .compiling import Compiler
from .contest import End, hold_contest
from .workload import Calls, Workload

# Of the device's memory, the most that one product's weights may take.
_MEMORY_SHARE = 1 / 6
# Some of torch's MPS operators index with 32 bits.
_LARGEST_MPS_TENSOR = 2**31 - 1
# How many cases ahead to look for kernels to compile.
_LOOKAHEAD = 8


@dataclass(frozen=True)
class _Poisoning:
    """Makes an output that is never written show as NaN."""

    runtime: Runtime

    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        for made in operands[-len(plan.allocations) :]:
            made.fill_(torch.nan if made.is_floating_point() else 0)
        self.runtime.launch(plan, operands)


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
    def __init__(self, backend: ShaderBackend, device: torch.device) -> None:
        self._backend, self._device = replace(backend, vetted_plan=None), device
        self._compiler = Compiler(backend.runtime)
        self._self_test = None
        if device.type == "mps":
            self._self_test = SelfTest(cast(MetalRuntime, backend.runtime), backend.profile)
        self._workload: Workload | None = None
        self._field = cache(self._find_field)
        # Why kernels were left out.
        self.faults: list[str] = []

    def obstacle(self, product: Product) -> str | None:
        room = int(_MEMORY_SHARE * device_for(self._device).memory())
        if self._device.type == "mps":
            room = min(room, _LARGEST_MPS_TENSOR)
        if product.nbytes <= room:
            return None
        return f"its weights take {format_bytes(product.nbytes)}, over {format_bytes(room)}"

    def metal4_mode(self, product: Product) -> str | None:
        return self._self_test.metal4_mode(problem_of(product, 1)) if self._self_test else None

    def _find_field(self, case: Case) -> _Field:
        problems = {tokens: problem_of(case.product, tokens) for tokens in case.tokens.ends}
        mode = self.metal4_mode(case.product)
        profile = APPLE_TENSOR[mode] if mode else self._backend.profile
        usual = {tokens: own_geometry(problem, profile) for tokens, problem in problems.items()}
        offered = candidates_for(*case, profile)
        plans = {
            geometry: [plan_for(problem, profile, geometry) for problem in problems.values()]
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
        torch.get_device_module(self._device).empty_cache()
        self._workload = self._workload or Workload(product, self._device)
        return self._workload

    def _wrongness(self, product: Product, geometry: Geometry, calls: Calls) -> str:
        """What is wrong with its result at the real size; empty if nothing is."""
        problem = problem_of(product, len(calls.expected))
        if self._self_test and (fault := self._self_test.fault(problem, geometry)):
            return fault
        backend = self._backend
        backend = replace(backend, runtime=_Poisoning(backend.runtime), geometry=geometry)
        y, again = (calls.run(backend, calls.turns[0]) for _ in range(2))
        error = ((y.float() - calls.expected).norm() / calls.expected.norm()).item()
        bound = bound_of(geometry, product.dtype) * (2 if product.kind in ("gated", "moe") else 1)
        names = ", ".join(k.name for k in plan_for(problem, backend.profile, geometry).kernels)
        if not error <= bound:
            return f"{names} gave a relative error of {error:.2g}, where {bound:g} is allowed"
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
