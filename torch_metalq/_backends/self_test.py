"""No kernel serves a caller on an Apple GPU before it has got a tiny case right on that GPU."""

import os
import platform
from functools import lru_cache

import torch

from .._native import fall_back
from .._plan import Geometry, Kernel, Plan, Problem, Profile, geometries_for, metal_source, plan_for
from . import disk_cache
from .metal_runtimes import MetalRuntime
from .probes import probe_for, run_probe
from .shader import ShaderBackend

_SECTION = "self-test"


def forget_verdicts() -> None:
    disk_cache.clear(_SECTION)


class SelfTest:
    def __init__(self, runtime: MetalRuntime, profile: Profile) -> None:
        self._runtime = runtime
        self._profile = profile
        # What is wrong with a plan's kernels; empty if nothing is.
        self._faults: dict[tuple[Kernel, ...], str] = {}
        self.vetted_plan = lru_cache(maxsize=4096)(self._first_sound_plan)

    def _first_sound_plan(self, problem: Problem) -> Plan | None:
        faults, sound = [], None
        for geometry in geometries_for(problem, self._profile):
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

        system = (platform.platform(), platform.version(), str(torch.__version__))
        route = (self._runtime.route, os.environ.get("PYTORCH_MPS_FAST_MATH"))
        sources = [metal_source(kernel) for kernel in plan.kernels]
        key = repr((self._runtime.chip, route, system, sources))
        if (verdict := disk_cache.load(_SECTION, key)) is not None:
            return verdict.decode()

        backend = ShaderBackend("metal", self._runtime, self._profile, geometry)
        outcome = run_probe(probe_for(problem, geometry), backend, torch.device("mps"))
        assert outcome.kernels == plan.kernels, "a probe must run the kernels that it vouches for"
        names = ", ".join(kernel.name for kernel in plan.kernels)
        fault = "" if outcome.passed else f"{names} failed its self-test: {outcome}"
        disk_cache.store(_SECTION, key, fault.encode())
        return fault
