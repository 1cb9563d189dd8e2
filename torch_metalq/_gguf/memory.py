"""A CPU tensor's own memory, as bytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def _runs(array: NDArray[Any]) -> Iterator[memoryview]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8).data
    else:
        for part in array:
            yield from _runs(part)


def has_separate_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and no dimension is expanded."""
    if tensor.is_contiguous():
        return True
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    is_expanded = any(size > 1 and stride == 0 for size, stride in steps)
    return not is_expanded and (tensor.shape[-1] == 1 or tensor.stride(-1) == 1)


def byte_runs(tensor: Tensor) -> Iterator[memoryview]:
    """The longest contiguous runs, in order, of a tensor that `has_separate_rows`."""
    tensor = tensor.detach()
    # NumPy has no bfloat16.
    return _runs((tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy())
