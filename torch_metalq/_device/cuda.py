"""An NVIDIA GPU."""

import platform
import re
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache

import torch

from .._plan.profiles import APPLE, HOPPER, NVIDIA, Profile
from .cuda_runtime import CudaRuntime
from .device import Device, Run, Selection
from .nvrtc import HOPPER_CAPABILITY, nvrtc_version
from .tuned import ProfileStore
from .vendor_matmul import VendorMatmulBackend

# The NVIDIA primitives use tensor core instructions that came with Ampere.
_AMPERE = (8, 0)


def profile_for(capability: tuple[int, int]) -> Profile:
    if capability == HOPPER_CAPABILITY:
        return HOPPER
    return NVIDIA if capability >= _AMPERE else APPLE


def cuda_backend(index: int, profile: Profile | None = None) -> VendorMatmulBackend:
    """The backend for one GPU. With `profile=APPLE` it runs exactly the text that a Mac would."""
    if torch.version.hip:
        raise RuntimeError("this is a ROCm build of torch, and the shaders need NVRTC")
    try:
        nvrtc_version()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"NVRTC cannot be loaded ({error}); `pip install cuda-bindings` provides it"
        ) from error
    profile = profile or profile_for(torch.cuda.get_device_capability(index))
    return VendorMatmulBackend("cuda", CudaRuntime(index, profile.primitives), profile)


def cuda_store(gpu: str, nvrtc_version: tuple[int, ...], profile: Profile) -> ProfileStore:
    """A machine may have several kinds of GPU, so each has its own file."""
    name = re.sub(r"[^a-z0-9]+", "-", f"cuda {gpu}".lower())
    system = f"{platform.system()} with NVRTC {'.'.join(map(str, nvrtc_version))}"
    return ProfileStore(name, gpu, system, profile)


class Cuda(Device):
    copies_from_pinned_memory = True
    # On an H100, ours was a quarter faster at 512 tokens and six times slower at 4,096.
    longest_latent_prompt = 512
    # An H100 takes a short prompt in a fraction of the time that Python needs for it.
    most_eager_tokens = 16
    launch_activity = torch.profiler.ProfilerActivity.CUDA

    @staticmethod
    def present() -> list[str]:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]

    def _load(self) -> Selection:
        backend = cuda_backend(self.torch.index)
        store = cuda_store(self.name, nvrtc_version(), backend.profile)
        backend.choose = lru_cache(maxsize=4096)(lambda _, problem: store.plan(problem))
        reason = f"the shaders through NVRTC, {backend.profile.name} tile sizes"
        return Selection(backend, reason, store=store)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.torch).total_memory)

    def usable_memory(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[0]

    def held_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.torch)

    def peak_growth(self, run: Run) -> int:
        torch.cuda.reset_peak_memory_stats(self.torch)
        before = torch.cuda.memory_allocated(self.torch)
        run()
        return torch.cuda.max_memory_allocated(self.torch) - before

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)

    def replayable(self, run: Run) -> Run:
        # Not through torch.cuda.graph, which empties the allocator's cache at each capture.
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        with torch.cuda.stream(self._side_stream):
            # Kernels are loaded and workspaces allocated here, outside the capture.
            run()
            self.synchronize()
            graph.capture_begin()
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay
