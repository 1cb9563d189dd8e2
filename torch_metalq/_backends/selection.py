"""Which backend serves a device."""

import threading
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, cast

import torch

from .._base.settings import fall_back
from .cpu import CpuBackend
from .cuda import cuda_backend
from .interface import Backend
from .metal import metal_backend
from .metal_runtimes import MetalRuntime
from .nvrtc import nvrtc_version
from .reference import ReferenceBackend
from .shader import ShaderBackend
from .tuning import ProfileStore, cuda_store, metal_store


class Selection(NamedTuple):
    backend: Backend
    # How it runs the ops, and why nothing better does.
    reason: str
    is_fallback: bool = False


_selections: dict[torch.device, Selection] = {}
_lock = threading.RLock()


def profile_store(device: torch.device, backend: ShaderBackend) -> ProfileStore:
    if device.type == "mps":
        return metal_store(cast(MetalRuntime, backend.runtime).chip, backend.profile)
    return cuda_store(torch.cuda.get_device_name(device), nvrtc_version(), backend.profile)


def _select(device: torch.device) -> Selection:
    try:
        if device.type == "mps":
            return Selection(*metal_backend())
        if device.type == "cuda":
            cuda = cuda_backend(device.index)
            cuda = replace(cuda, vetted_plan=lru_cache(4096)(profile_store(device, cuda).plan))
            return Selection(cuda, f"the shaders through NVRTC, {cuda.profile.name} tile sizes")
        if device.type == "cpu":
            cpu = CpuBackend()
            return Selection(cpu, f"C++ kernels for {cpu.instruction_set}")
        problem = f"it has no kernels for {device.type} devices"
    except RuntimeError as error:
        problem = f"its {device.type} kernels are not available: {error}"
    fall_back(problem, "the slow reference decoder")
    return Selection(ReferenceBackend(), problem, is_fallback=True)


def selection_for(device: torch.device) -> Selection:
    if device not in _selections:
        # Loading a backend registers kernels, which two threads must not do at once.
        with _lock:
            if device not in _selections:
                _selections[device] = _select(device)
    return _selections[device]


def backend_for(device: torch.device) -> Backend:
    return selection_for(device).backend


def present_device(device: torch.device | str | None = None) -> torch.device:
    """The device with its index filled in, or the best one here. Raises if it is absent."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"device {str(device)!r} is not available: {cause}") from error


def backend(device: torch.device | str) -> str:
    """What serves this device: "metal", "cuda", "cpu" or "reference". May build native code."""
    return backend_for(present_device(device)).name
