"""A tensor as a kernel sees it: runs of bytes at offsets from one address."""

import torch


class View:
    """Touches only the tensor's own elements, however far apart they lie."""

    def __init__(self, tensor: torch.Tensor):
        if tensor.device.type != "cpu":
            raise ValueError(f"the simulator takes CPU tensors, not {tensor.device}")
        item = tensor.element_size()
        # A broadcast dimension adds no bytes. The rest go in the order of memory.
        dimensions = sorted(
            (stride * item, size)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            if size > 1 and stride > 0
        )
        self.run_bytes = item if tensor.numel() else 0
        while dimensions and dimensions[0][0] == self.run_bytes:
            self.run_bytes *= dimensions.pop(0)[1]
        offsets = torch.zeros(1 if tensor.numel() else 0, dtype=torch.int64)
        for stride, size in dimensions:
            offsets = (torch.arange(size)[:, None] * stride + offsets).flatten()
        self.run_offsets = offsets.unique()
        self.address = tensor.data_ptr()
        self.identity = (self.address, self.run_bytes, tuple(dimensions))

        # Row i is the run that would start at byte i.
        starts = int(self.run_offsets[-1]) + 1 if tensor.numel() else 0
        self._windows = torch.empty(0, dtype=torch.uint8).set_(
            tensor.untyped_storage(),
            tensor.storage_offset() * item,
            (starts, self.run_bytes),
            (1, 1),
        )

    def read(self) -> torch.Tensor:
        """The runs, one to a row."""
        return self._windows[self.run_offsets]

    def write(self, runs: torch.Tensor) -> None:
        self._windows[self.run_offsets] = runs
