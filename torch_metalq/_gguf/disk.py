"""Moving bytes between a file and a tensor's memory, and noticing that the file has changed."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .layout import GgufError, about

# Linux stops a read just short of 2 GiB, and macOS refuses a longer one.
_LONGEST_READ = 2**30


class Identity(NamedTuple):
    """No ctime: macOS changes that when it merely notes a file's last use."""

    inode: int
    size: int
    modified: int


def identify(descriptor: int) -> Identity:
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise GgufError("a folder, not a GGUF file")
    if not stat.S_ISREG(status.st_mode):
        raise GgufError("a device or a pipe, not a GGUF file")
    return Identity(status.st_ino, status.st_size, status.st_mtime_ns)


def check_unchanged(descriptor: int, identity: Identity) -> None:
    if identify(descriptor) != identity:
        raise GgufError("the file was changed or replaced after it was opened")


@contextmanager
def opened(path: Path) -> Iterator[int]:
    """A descriptor. Any failure while it is open becomes a `GgufError` that names the file."""
    with about(path):
        try:
            # Without the flag, opening a pipe waits for a writer.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise GgufError(error.strerror or str(error)) from error


def fill(buffer: memoryview, descriptor: int, offset: int) -> None:
    done = 0
    while done < len(buffer):
        count = os.preadv(descriptor, [buffer[done : done + _LONGEST_READ]], offset + done)
        if count == 0:
            raise GgufError("the file shrank while it was read")
        done += count


def has_separate_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and no dimension is expanded."""
    if tensor.is_contiguous():
        return True
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    is_expanded = any(size > 1 and stride == 0 for size, stride in steps)
    return not is_expanded and (tensor.shape[-1] == 1 or tensor.stride(-1) == 1)


def _runs(array: NDArray[Any]) -> Iterator[memoryview]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8).data
    else:
        for part in array:
            yield from _runs(part)


def byte_runs(tensor: Tensor) -> Iterator[memoryview]:
    """The longest contiguous runs, in order, of a tensor that `has_separate_rows`."""
    tensor = tensor.detach()
    # NumPy has no bfloat16.
    return _runs((tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy())
