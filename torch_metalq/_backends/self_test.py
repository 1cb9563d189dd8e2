"""No kernel serves a caller on an Apple GPU before it has got a tiny case right on that GPU."""

from functools import lru_cache
from typing import Any, cast

import torch

from .._native import fall_back
from .._plan import (
    Geometry,
    Kernel,
    Plan,
    Problem,
    Profile,
    Tiled,
    geometries_for,
    metal_source,
    plan_for,
)
from . import disk_cache
from .matrix_units import SECTION as UNITS_SECTION
from .matrix_units import MatrixUnits
from .metal_runtimes import MetalRuntime, machine_key
from .probes import probe_for, run_probe
from .shader import ShaderBackend

_SECTION = "self-test"


def forget_verdicts() -> None:
    disk_cache.clear(_SECTION)
    disk_cache.clear(UNITS_SECTION)


class SelfTest:
    def __init__(self, runtime: MetalRuntime, profile: Profile) -> None:
        self._runtime = runtime
        self._profile = profile
        self._units = MatrixUnits(runtime)
        # What is wrong with a plan's kernels; empty if nothing is.
        self._faults: dict[tuple[Kernel, ...], str] = {}
        self.vetted_plan = lru_cache(maxsize=4096)(self._first_sound_plan)

    def _geometries(self, problem: Problem) -> list[Geometry | None]:
        """Metal 4's tile comes first, where it has earned that."""
        geometries = geometries_for(problem, self._profile)
        if isinstance(geometries[0], Tiled):
            families = {kernel.family for kernel in plan_for(problem, self._profile).kernels}
            work = "dense" if "qmm" in families else "experts"
            if profile := self._units.profile_for(work, cast(Any, problem).dtype):
                return [geometries_for(problem, profile)[0], *geometries]
        return geometries

    def _first_sound_plan(self, problem: Problem) -> Plan | None:
        faults, sound = [], None
        for geometry in self._geometries(problem):
            plan = plan_for(problem, self._profile, geometry)
            if plan.launches and plan.kernels not in self._faults:
                self._faults[plan.kernels] = self._find_fault(problem, geometry, plan)
            if not self._faults.get(plan.kernels):
                sound = plan
                break
            faults.append(self._faults[plan.kernels])
        if faults:
            fall_back(
                "\n".join(
                    [*dict.fromkeys(faults), "Please report this, with `torch-metalq doctor`."]
                ),
                "a slower kernel" if sound else "the slow reference decoder",
            )
        return sound

    def _find_fault(self, problem: Problem, geometry: Geometry | None, plan: Plan) -> str:
        # Each process compiles anyway, so a compiler's passing trouble is never remembered.
        try:
            for kernel in plan.kernels:
                self._runtime.compile(kernel)
        except RuntimeError as error:
            return str(error)

        sources = [metal_source(kernel) for kernel in plan.kernels]
        key = repr((machine_key(self._runtime), sources))
        if (verdict := disk_cache.load(_SECTION, key)) is not None:
            return verdict.decode()

        backend = ShaderBackend("metal", self._runtime, self._profile, geometry)
        outcome = run_probe(probe_for(problem, geometry), backend, torch.device("mps"))
        assert outcome.kernels == plan.kernels, "a probe must run the kernels that it vouches for"
        names = ", ".join(kernel.name for kernel in plan.kernels)
        fault = "" if outcome.passed else f"{names} failed its self-test: {outcome}"
        disk_cache.store(_SECTION, key, fault.encode())
        return fault
