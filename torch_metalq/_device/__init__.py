"""One `Device` for each kind of hardware. Importing this gives every operator its kernel."""

from functools import partial
from typing import Any

import torch

from .._ops.operator import LIBRARY, OPERATORS, Operator
from .cpu import Cpu
from .cuda import Cuda
from .cuda_runtime import replaying
from .device import Device
from .metal import Metal

__all__ = ["Device", "backend", "device_for", "every_device", "present_device"]

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "mps": Metal, "cuda": Cuda}
_devices: dict[torch.device, Device] = {}


def device_for(device: torch.device) -> Device:
    # Two threads that come first at once must get the same one.
    return _devices.get(device) or _devices.setdefault(
        device, _KINDS.get(device.type, Device)(device)
    )


def every_device() -> list[str]:
    """Those here that we have kernels for."""
    return [name for kind in _KINDS.values() for name in kind.present()]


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
    return device_for(present_device(device)).backend.name


def _dispatch(operator: type[Operator], *arguments: Any) -> torch.Tensor:
    """The kernel for any device.

    Native code takes its place when it loads: wholly on the CPU, and on MPS for a call that repeats
    an earlier one. Both come back here with arguments that they do not accept, for the error.
    """
    call = operator(*arguments)
    call.check()
    if call.is_composite:
        return call.reference()
    return device_for(arguments[0].device).backend.run(call)


for _name, _operator in OPERATORS.items():
    LIBRARY.impl(_name, partial(_dispatch, _operator), "CompositeExplicitAutograd")
    LIBRARY.impl(_name, replaying(partial(_dispatch, _operator)), "CUDA")
