"""An NVIDIA GPU."""

from contextlib import AbstractContextManager
from functools import cached_property

import torch

from .device import Device, Run


class Cuda(Device):
    copies_from_pinned_memory = True
    launch_activity = torch.profiler.ProfilerActivity.CUDA

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.torch).total_memory)

    def usable_memory(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[0]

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
