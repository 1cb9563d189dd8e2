"""No kernel serves a caller on an Apple GPU before it has got a tiny case right on that GPU."""

from functools import lru_cache

import torch

from .._base import disk_cache
from .._base.settings import fall_back
from .._plan import (
    APPLE_TENSOR,
    Geometry,
    JointProblem,
    Kernel,
    LinearProblem,
    Plan,
    Problem,
    ProductProblem,
    Profile,
    Tiled,
    WaveProblem,
    geometries_for,
    metal_source,
    own_geometry,
    plan_for,
)
from .matrix_units import SECTION as UNITS_SECTION
from .matrix_units import MatrixUnits
from .metal_runtimes import MetalRuntime, machine_key
from .probes import probe_for, run_probe
from .shader import ShaderBackend
from .tuning import metal_store

_SECTION = "self-test"


def forget_verdicts() -> None:
    disk_cache.clear(_SECTION)
    disk_cache.clear(UNITS_SECTION)


class SelfTest:
    def __init__(self, runtime: MetalRuntime, profile: Profile) -> None:
        self._runtime = runtime
        self._profile = profile
        self._units = MatrixUnits(runtime)
        self._store = metal_store(runtime.chip, profile)
        # What is wrong with a plan's kernels; empty if nothing is.
        self._faults: dict[tuple[Kernel, ...], str] = {}
        self.vetted_plan = lru_cache(maxsize=4096)(self._first_sound_plan)

    def metal4_mode(self, problem: ProductProblem | WaveProblem) -> str | None:
        is_dense = isinstance(problem, LinearProblem | JointProblem)
        return self._units.mode_for("dense" if is_dense else "experts", problem.dtype)

    def _geometries(self, problem: Problem) -> list[Geometry | None]:
        """A tuned one comes first, and then Metal 4's tile, where it has earned that."""
        geometries = geometries_for(problem, self._profile)
        if geometries[0] is None or not isinstance(problem, ProductProblem | WaveProblem):
            return geometries
        is_tiled = isinstance(geometries[0], Tiled)
        if is_tiled and (mode := self.metal4_mode(problem)):
            geometries.insert(0, own_geometry(problem, APPLE_TENSOR[mode]))
        if tuned := self._store.find(problem):
            # Where a tile won or lost, the result holds only for the units that were timed.
            has_tiles = is_tiled or isinstance(tuned.geometry, Tiled)
            if not has_tiles or tuned.metal4 == self.metal4_mode(problem):
                geometries.insert(0, tuned.geometry)
        return geometries

    def fault(self, problem: Problem, geometry: Geometry | None) -> str:
        """What is wrong with the kernels of that plan; empty if nothing is."""
        plan = plan_for(problem, self._profile, geometry)
        if plan.launches and plan.kernels not in self._faults:
            self._faults[plan.kernels] = self._find_fault(problem, geometry, plan)
        return self._faults.get(plan.kernels, "")

    def _first_sound_plan(self, problem: Problem) -> Plan | None:
        faults, sound = [], None
        for geometry in self._geometries(problem):
            if not (fault := self.fault(problem, geometry)):
                sound = plan_for(problem, self._profile, geometry)
                break
            faults.append(fault)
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
