"""One `Device` for each kind of hardware."""

from functools import cache

import torch

from .._backends import present_device
from .cpu import Cpu
from .cuda import Cuda
from .device import Device
from .metal import Metal

__all__ = ["Device", "device_for", "present_device"]

_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "mps": Metal}


@cache
def device_for(device: torch.device) -> Device:
    return _KINDS.get(device.type, Device)(device)
