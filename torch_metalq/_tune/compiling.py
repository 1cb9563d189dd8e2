"""Compiles candidates' kernels before they are timed, on every core where that is safe."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from .._backends.cuda import CudaRuntime
from .._backends.metal_runtimes import CompileShaderRuntime
from .._plan import Kernel, Launch, Plan

# Each compiler takes a few hundred megabytes.
_MOST_THREADS = 16


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Compiler:
    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        # torch.mps.compile_shader promises nothing about threads.
        is_serial = isinstance(runtime, CompileShaderRuntime)
        self._threads = 1 if is_serial else min(_cores(), _MOST_THREADS)
        # The compiler's complaint about each kernel; empty if it had none.
        self._faults: dict[Kernel, str] = {}

    def _compile_one(self, launch: Launch) -> str:
        try:
            self._runtime.compile(
                launch if isinstance(self._runtime, CudaRuntime) else launch.kernel
            )
        except RuntimeError as error:
            return str(error)
        return ""

    def _new(self, plans: Iterable[Plan], seen: set[Kernel]) -> Iterator[Launch]:
        for plan in plans:
            for launch in plan.launches:
                if launch.kernel not in self._faults and launch.kernel not in seen:
                    seen.add(launch.kernel)
                    yield launch

    def compile(self, plans: Iterable[Plan], later: Iterable[Plan]) -> None:
        """Threads that would be idle take kernels from `later`. None runs on during a timing."""
        seen: set[Kernel] = set()
        launches = list(self._new(plans, seen))
        launches += islice(self._new(later, seen), -len(launches) % self._threads)
        pool = ThreadPoolExecutor(self._threads)
        try:
            faults = (pool.map if self._threads > 1 else map)(self._compile_one, launches)
            self._faults.update(zip((launch.kernel for launch in launches), faults, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def fault(self, plan: Plan) -> str:
        return next(filter(None, (self._faults[kernel] for kernel in plan.kernels)), "")
