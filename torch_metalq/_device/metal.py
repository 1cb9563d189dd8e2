"""An Apple GPU: a route to it, and plans that have passed the self-test there."""

import platform
from collections.abc import Sequence

import torch

from .._base.native_build import NativeBuildError
from .._base.settings import choice, count, fall_back
from .._ops.operator import Operator
from .._plan.problem import Problem, Product
from .._plan.profiles import Geometry
from .apple_gpus import probe_profile
from .backends import ShaderBackend
from .device import Device, Run, Selection
from .metal_runtimes import BridgeRuntime, CompileShaderRuntime, MetalRuntime
from .program import Call
from .runtime import Runtime
from .self_test import SelfTest, forget_verdicts
from .tuned import ProfileStore

# A few layers' launches: the GPU starts early, and commits stay a small part of the host's time.
_DEFAULT_COMMIT_INTERVAL = 32


def _choose_runtime() -> tuple[MetalRuntime, str, bool]:
    """The runtime, how it reaches the GPU, and whether that is second best."""
    route = choice("TORCH_METALQ_MPS_ROUTE", (BridgeRuntime.route, CompileShaderRuntime.route))
    if route == CompileShaderRuntime.route:
        return (
            CompileShaderRuntime(),
            "torch.mps.compile_shader, as TORCH_METALQ_MPS_ROUTE asks",
            False,
        )
    try:
        interval = count("TORCH_METALQ_COMMIT_INTERVAL", "launches", _DEFAULT_COMMIT_INTERVAL)
        return BridgeRuntime(interval), "the Objective-C++ bridge", False
    except NativeBuildError as error:
        problem = f"its Metal bridge is not available: {error}"
    if route:
        raise ValueError(f"TORCH_METALQ_MPS_ROUTE is bridge, but {problem}")
    fall_back(problem, "torch.mps.compile_shader, which costs more time a launch")
    return CompileShaderRuntime(), f"torch.mps.compile_shader, because {problem}", True


class Metal(Device):
    # Some of torch's MPS operators index with 32 bits.
    largest_tensor = 2**31 - 1
    # macOS is reported to abort a command buffer after about five seconds. At this length, those of
    # an 8B model have about 2e12 operations, and the smallest M1 can do 2.6e12 a second.
    chunk_reach = 1 << 15
    # From when the kernels are loaded.
    _self_test: SelfTest | None = None
    _bridge: BridgeRuntime | None = None

    @staticmethod
    def present() -> list[str]:
        return ["mps"] if torch.backends.mps.is_available() else []

    def _load(self) -> Selection:
        runtime, how, is_fallback = _choose_runtime()
        self._bridge = runtime if isinstance(runtime, BridgeRuntime) else None
        # The kernel's release, since a Python built with an older SDK is told a wrong macOS.
        system = f"{platform.system()} {platform.release()}"
        profile = probe_profile(self, runtime)
        store = ProfileStore("mps", runtime.chip, system, profile)
        self._self_test = SelfTest(self, runtime, store)
        backend = ShaderBackend("metal", runtime, profile, choose=self._self_test.vetted_plan)
        return Selection(backend, f"the shaders through {how}", is_fallback, store)

    def prepare(self, calls: Sequence[Call]) -> None:
        backend = self.backend
        if self._self_test:
            backend.prepare(calls, self._self_test.likely_plan)

    @property
    def prepares_prompts(self) -> bool:
        # Every process compiles its libraries again, where CUDA's are kept on disk.
        runtime = self.backend.runtime if isinstance(self.backend, ShaderBackend) else None
        return isinstance(runtime, Runtime) and runtime.compiles_on_any_thread

    def fault(self, operator: type[Operator], problem: Problem, geometry: Geometry) -> str:
        return self._self_test.fault(operator, problem, geometry) if self._self_test else ""

    def metal4_mode(self, product: Product) -> str | None:
        return self._self_test.units.mode_for(product) if self._self_test else None

    def examine_afresh(self, dtypes: Sequence[torch.dtype]) -> str:
        # So that each kernel tests itself again, and Metal 4 is judged anew.
        forget_verdicts()
        return self._self_test.describe(dtypes) if self._self_test else ""

    def memory_limit(self) -> int:
        return min(self.memory(), torch.mps.recommended_max_memory())

    def held_bytes(self) -> int:
        return torch.mps.driver_allocated_memory()

    def peak_growth(self, run: Run) -> int:
        # There is no peak to ask for, but the allocator keeps all that it has needed.
        self.empty_cache()
        before = torch.mps.driver_allocated_memory()
        run()
        return max(0, torch.mps.driver_allocated_memory() - before)

    def synchronize(self) -> None:
        super().synchronize()
        self.confirm_work()

    def watch_work(self) -> int | None:
        return self._bridge.watch_work() if self._bridge else None

    def confirm_work(self, mark: int | None = None) -> int:
        return self._bridge.confirm_work(mark) if self._bridge else 0
