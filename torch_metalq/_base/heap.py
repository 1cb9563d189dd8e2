"""Gives freed memory back to the system, which glibc does not do unasked.

Before 2.38 it cannot fit an aligned block, such as a tensor, into the hole that an equal one left.
So each layer's scratch takes new pages, and a short prompt can strand ten times what it needs.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache

_USAGE = "/proc/self/statm"
# Filling this much takes a layer far longer than a trim does.
_LARGE_SCRATCH_BYTES = 1 << 20


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    if sys.platform != "linux" or not os.access(_USAGE, os.R_OK):
        return None
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim.argtypes = [ctypes.c_size_t]
    return trim


def resident_bytes() -> int:
    descriptor = os.open(_USAGE, os.O_RDONLY)
    try:
        return int(os.read(descriptor, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(descriptor)


class Trimmer:
    """Looks at the process's size every `period` calls of a layer, or sooner after much scratch."""

    def __init__(self, slack: int, period: int) -> None:
        self._slack, self._period = slack, period
        # Since the last look.
        self._calls = self._scratch_bytes = 0
        self._least = 0

    def _trim(self) -> None:
        if (trim := _malloc_trim()) is not None:
            trim(0)
            self._least = resident_bytes()

    def _trim_if_grown(self) -> None:
        """By more than the slack: pages that were given back cost time to take again."""
        if _malloc_trim() is None:
            return
        if (resident := resident_bytes()) > self._least + self._slack:
            self._trim()
        else:
            self._least = min(self._least, resident)

    def before(self, scratch_bytes: int) -> None:
        """Large scratch gets a trim on both sides, so that it never adds to attention's."""
        if scratch_bytes >= _LARGE_SCRATCH_BYTES:
            self._trim()

    def after(self, scratch_bytes: int) -> None:
        self._calls += 1
        self._scratch_bytes += scratch_bytes
        if self._calls < self._period and self._scratch_bytes < _LARGE_SCRATCH_BYTES:
            return
        self._calls = self._scratch_bytes = 0
        if scratch_bytes >= _LARGE_SCRATCH_BYTES:
            self._trim()
        else:
            self._trim_if_grown()
