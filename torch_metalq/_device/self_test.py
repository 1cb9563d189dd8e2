"""No kernel serves a caller on an Apple GPU before it has got a tiny case right on that GPU."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from .._base import disk_cache
from .._base.settings import fall_back
from .._ops.operator import Operator
from .._plan.launch import Kernel, Plan
from .._plan.problem import Problem, ProductProblem, geometries_for, plan_for
from .._plan.profiles import APPLE_TENSOR, Geometry, Tiled
from .._plan.source import metal_source
from . import apple_gpus
from .backends import ShaderBackend, try_example
from .device import Device
from .matrix_units import SECTION as UNITS_SECTION
from .matrix_units import MatrixUnits
from .metal_runtimes import MetalRuntime, machine_key
from .runtime import Compiler
from .tuned import ProfileStore

_SECTION = "self-test"
_PASSED = b""


def forget_verdicts() -> None:
    for section in (_SECTION, UNITS_SECTION, apple_gpus.SECTION):
        disk_cache.clear(section)


class SelfTest:
    def __init__(self, device: Device, runtime: MetalRuntime, store: ProfileStore) -> None:
        self._device, self._runtime, self._store = device, runtime, store
        self._profile = store.profile
        self.units = MatrixUnits(device, runtime, self._profile)
        # What is wrong with a plan's kernels; empty if nothing is.
        self._faults: dict[tuple[Kernel, ...], str] = {}
        self.vetted_plan = lru_cache(maxsize=4096)(self._first_sound_plan)

    def _geometries(self, problem: Problem) -> list[Geometry | None]:
        """A tuned one comes first, and then Metal 4's tile, where it has earned that."""
        geometries = geometries_for(problem, self._profile)
        if geometries[0] is None or not isinstance(problem, ProductProblem):
            return geometries
        (product, _), is_tiled = problem.product(), isinstance(geometries[0], Tiled)
        if is_tiled and (mode := self.units.mode_for(product)):
            geometries.insert(0, problem.geometries(APPLE_TENSOR[mode])[0])
        if tuned := self._store.find(problem):
            # Where a tile won or lost, the result holds only for the units that were timed.
            has_tiles = is_tiled or isinstance(tuned.geometry, Tiled)
            if not has_tiles or tuned.metal4 == self.units.mode_for(product):
                geometries.insert(0, tuned.geometry)
        return geometries

    def describe(self, dtypes: Sequence[torch.dtype]) -> str:
        """The forms of the kernels that this GPU gets."""
        return f"{apple_gpus.describe(self._profile)}\n{self.units.describe(dtypes)}"

    def likely_plan(self, problem: Problem) -> Plan:
        """The one that will serve, unless it fails."""
        return plan_for(problem, self._profile, self._geometries(problem)[0])

    def fault(self, operator: type[Operator], problem: Problem, geometry: Geometry | None) -> str:
        """What is wrong with the kernels of that plan; empty if nothing is."""
        plan = plan_for(problem, self._profile, geometry)
        if plan.launches and plan.kernels not in self._faults:
            self._faults[plan.kernels] = self._find_fault(operator, problem, geometry, plan)
        return self._faults.get(plan.kernels, "")

    def _first_sound_plan(self, operator: type[Operator], problem: Problem) -> Plan | None:
        faults, sound = [], None
        for geometry in self._geometries(problem):
            if not (fault := self.fault(operator, problem, geometry)):
                sound = plan_for(problem, self._profile, geometry)
                break
            faults.append(fault)
        if faults:
            lines = [*dict.fromkeys(faults), "Please report this, with `torch-metalq doctor`."]
            fall_back(
                "\n".join(lines), "a slower kernel" if sound else "the slow reference decoder"
            )
        return sound

    def _find_fault(
        self, operator: type[Operator], problem: Problem, geometry: Geometry | None, plan: Plan
    ) -> str:
        # Each process compiles anyway, so a compiler's passing trouble is never remembered.
        compiler = Compiler(self._runtime)
        compiler.compile([plan])
        if complaint := compiler.fault(plan):
            return complaint

        sources = [metal_source(kernel) for kernel in plan.kernels]
        key = repr((machine_key(self._runtime), sources))
        if disk_cache.load(_SECTION, key) == _PASSED:
            return ""

        backend = ShaderBackend("metal", self._runtime, self._profile)
        outcome = try_example(operator, problem, geometry, backend, self._device.torch)
        assert outcome.kernels == plan.kernels, "an example must run the kernels it vouches for"
        self._device.confirm_work()
        # A failure is not kept: it may come from an aborted command buffer that nothing watched.
        if outcome.passed:
            disk_cache.store(_SECTION, key, _PASSED)
            return ""
        names = ", ".join(kernel.name for kernel in plan.kernels)
        return f"{names} failed its self-test: {outcome}"
