"""What the rest of the package may ask of any hardware: its kernels, its memory and its clock."""

import gc
import os
import platform
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from .._base.settings import fall_back
from .._ops.operator import Operator
from .._plan.problem import Problem, Product
from .._plan.profiles import Geometry
from .backends import Backend
from .program import Call, Instruction, Program
from .tuned import ProfileStore

Run = Callable[[], object]
# These tell of the GPU's state, and not of the kernel or the model that met them.
GPU_FAILURES = (torch.OutOfMemoryError, torch.AcceleratorError)

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Loading a backend registers kernels, which two threads must not do at once.
_loading = threading.RLock()


class Selection(NamedTuple):
    backend: Backend
    # How it runs the ops, and why nothing better does.
    reason: str
    is_fallback: bool = False
    # A GPU's tuned profile.
    store: ProfileStore | None = None


@cache
def processor_name() -> str:
    """On a Mac this is the chip, which is its GPU too."""
    name = platform.machine()
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip() or name
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = (line for line in cpuinfo.read_text().splitlines() if "model name" in line)
        return next(lines, name).partition(": ")[2] or name
    return name


def quiet_profile(activity: ProfilerActivity, **settings: Any) -> profile:
    # Or the profiler announces each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    return profile(activities=[activity], **settings)


class Device:
    """As it stands, this serves a kind of device that we have no kernels for."""

    is_gpu = True
    # Whether a copy from the host is faster out of memory that is pinned.
    copies_from_pinned_memory = False
    # What the profiler must watch to see each launch. The CPU's activity shows only operators.
    launch_activity = ProfilerActivity.CPU

    # In bytes.
    largest_tensor = sys.maxsize
    # A prompt of up to this many tokens is not worth a recording, which takes half a second. On the
    # CPU, Python adds about 10 ms to each such prompt of SmolLM2.
    most_eager_tokens = 64
    # The most positions that a prompt's widest chunk may attend to.
    chunk_reach = sys.maxsize
    # Past this many tokens, PyTorch's attention takes a latent model's prompt faster than ours.
    longest_latent_prompt = sys.maxsize

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self._selection: Selection | None = None

    @staticmethod
    def present() -> list[str]:
        """torch's names for those of this kind that are here."""
        return []

    def _load(self) -> Selection | None:
        """Raises RuntimeError if the kernels are not available."""
        return None

    def _select(self) -> Selection:
        try:
            if loaded := self._load():
                return loaded
            problem = f"it has no kernels for {self.torch.type} devices"
        except GPU_FAILURES:
            # The next use tries again.
            raise
        except RuntimeError as error:
            problem = f"its {self.torch.type} kernels are not available: {error}"
        fall_back(problem, "the slow reference decoder")
        return Selection(Backend(), problem, is_fallback=True)

    @property
    def selection(self) -> Selection:
        """The first use may build native code."""
        if self._selection is None:
            with _loading:
                self._selection = self._selection or self._select()
        return self._selection

    @property
    def backend(self) -> Backend:
        return self.selection.backend

    def instruction(self, call: Call) -> Instruction:
        """Resolve a call, without running it: into launches, where it is ours and on a GPU."""
        return self.backend.instruction(call)

    def prepare(self, calls: Sequence[Call]) -> None:
        """Compile the kernels of these calls at once, which `instruction` would do in turn."""
        if store := self.selection.store:
            self.backend.prepare(calls, store.plan)

    @property
    def prepares_prompts(self) -> bool:
        """Whether compiling a first prompt's kernels at once is worth recording it to find them."""
        return False

    def program(
        self, instructions: Sequence[Instruction], scratch: torch.Tensor | None = None
    ) -> Program:
        """Making it runs nothing. It serves one caller at a time."""
        return self.backend.program(instructions, scratch)

    def fault(self, operator: type[Operator], problem: Problem, geometry: Geometry) -> str:
        """What a self-test finds wrong with that plan's kernels; empty if nothing."""
        return ""

    def metal4_mode(self, product: Product) -> str | None:
        """The key of APPLE_TENSOR that serves its prompts, if any."""
        return None

    def examine_afresh(self, dtypes: Sequence[torch.dtype]) -> str:
        """For `doctor`: forget what earlier runs found, and describe the optional hardware."""
        return ""

    @property
    def name(self) -> str:
        return processor_name()

    def memory(self) -> int:
        """The bytes that it has."""
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):
            return min(installed, int(_CONTAINER_LIMIT.read_text()))
        return installed

    def memory_limit(self) -> int:
        """The most of them that the system lets one process work with."""
        return self.memory()

    def usable_memory(self) -> int:
        """The bytes that this process can expect to get."""
        return self.memory_limit()

    def held_bytes(self) -> int:
        """What its allocator holds now, apart from the process's own memory."""
        return 0

    def release(self) -> None:
        """Give back the memory of tensors that are no longer used."""
        gc.collect()
        self.empty_cache()

    def empty_cache(self) -> None:
        torch.get_device_module(self.torch).empty_cache()

    def peak_growth(self, run: Run) -> int:
        """The most bytes that tensors take during the run, beyond those that they took before."""
        with quiet_profile(ProfilerActivity.CPU, profile_memory=True) as profiled:
            run()
        events = profiled.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return max(accumulate((size for _, size in changes), initial=0))

    def current(self) -> AbstractContextManager[object]:
        """Within this, torch's functions that take no device mean this one."""
        return nullcontext()

    def synchronize(self) -> None:
        torch.get_device_module(self.torch).synchronize()

    def watch_work(self) -> int | None:
        """Have `confirm_work` cover torch's next operator, as it does ours. Gives a mark for it."""
        return None

    def confirm_work(self, mark: int | None = None) -> int:
        """Where a GPU can drop work in silence, wait for this thread's, up to the mark if given.

        Raises one of GPU_FAILURES if some was dropped. Otherwise, gives how often that has
        happened in this process.
        """
        return 0

    def replayable(self, run: Run) -> Run:
        """The same work with as little of Python as the device allows, for timing.

        It is run once here, so that its kernels are compiled. Its tensors must outlive the result.
        """
        run()
        return run

    def seconds(self, run: Run) -> float:
        self.synchronize()
        start = time.perf_counter()
        run()
        self.synchronize()
        return time.perf_counter() - start
