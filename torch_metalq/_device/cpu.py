"""The CPU."""

import torch

from .device import Device, processor_name


class Cpu(Device):
    is_gpu = False

    @property
    def name(self) -> str:
        return f"{processor_name()}, {torch.get_num_threads()} threads"

    def empty_cache(self) -> None:
        """torch keeps none here."""
