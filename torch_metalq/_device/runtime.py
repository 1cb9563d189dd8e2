"""What a way to run the shaders must offer, and compiling on many cores."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Protocol, runtime_checkable

from torch import Tensor

from .._plan.launch import Kernel, Launch, Plan
from .program import Replayer

# Each compiler takes a few hundred megabytes.
_MOST_THREADS = 16


class Launcher(Protocol):
    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        """Compile what is new in the plan and enqueue its launches."""


@runtime_checkable
class Runtime(Launcher, Protocol):
    """A way to run the shaders on a GPU."""

    compiles_on_any_thread: bool
    replayer: Replayer

    def compile(self, launch: Launch) -> object:
        """Raises RuntimeError, with the compiler's own message, if the GPU cannot run it."""


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Compiler:
    """Compiles kernels before they are needed, on every core where that is safe."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = min(_cores(), _MOST_THREADS) if runtime.compiles_on_any_thread else 1
        # The compiler's complaint about each kernel; empty if it had none.
        self._faults: dict[Kernel, str] = {}

    def _compile_one(self, launch: Launch) -> str:
        try:
            self._runtime.compile(launch)
        except RuntimeError as error:
            return str(error)
        return ""

    def _new(self, plans: Iterable[Plan], seen: set[Kernel]) -> Iterator[Launch]:
        for plan in plans:
            for launch in plan.launches:
                if launch.kernel not in self._faults and launch.kernel not in seen:
                    seen.add(launch.kernel)
                    yield launch

    def compile(self, plans: Iterable[Plan], later: Iterable[Plan] = ()) -> None:
        """Threads that would be idle take kernels from `later`. All have ended on return."""
        seen: set[Kernel] = set()
        launches = list(self._new(plans, seen))
        launches += islice(self._new(later, seen), -len(launches) % self._threads)
        pool = ThreadPoolExecutor(self._threads)
        # A pool takes no work once the main thread has ended, though others may go on.
        is_shared = self._threads > 1 and threading.main_thread().is_alive()
        try:
            faults = (pool.map if is_shared else map)(self._compile_one, launches)
            self._faults.update(zip((launch.kernel for launch in launches), faults, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def fault(self, plan: Plan) -> str:
        return next(filter(None, (self._faults[kernel] for kernel in plan.kernels)), "")
