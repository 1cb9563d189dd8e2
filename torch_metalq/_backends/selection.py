"""Which backend serves a device."""

from functools import cache
from typing import Protocol

import torch

from .._formats import Format
from .._native import NativeBuildError
from .cpu import CpuBackend
from .cuda import cuda_backend
from .fallback import fall_back
from .reference import ReferenceBackend


class Backend(Protocol):
    """The ops, on arguments that have already been checked."""

    @property
    def name(self) -> str: ...

    def linear(
        self, x: torch.Tensor, packed: torch.Tensor, format: Format, bias: torch.Tensor | None
    ) -> torch.Tensor: ...

    def dequantize(
        self, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def embedding(
        self, ids: torch.Tensor, packed: torch.Tensor, format: Format, dtype: torch.dtype
    ) -> torch.Tensor: ...


@cache
def backend_for(device: torch.device) -> Backend:
    try:
        if device.type == "cpu":
            return CpuBackend()
        if device.type == "cuda":
            return cuda_backend(device.index)
        problem = f"it has no kernels for {device.type} devices"
    except (NativeBuildError, RuntimeError) as error:
        problem = f"its {device.type} kernels are not available: {error}"
    fall_back(problem, "the slow PyTorch decoder")
    return ReferenceBackend()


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
