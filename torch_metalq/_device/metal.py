"""An Apple GPU."""

import torch

from .device import Device, Run


class Metal(Device):
    def usable_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def peak_growth(self, run: Run) -> int:
        # There is no peak to ask for, but the allocator keeps all that it has needed.
        self.empty_cache()
        before = torch.mps.driver_allocated_memory()
        run()
        return max(0, torch.mps.driver_allocated_memory() - before)
