"""What a test can see of the device, and the switches that stop its kernels."""

import ctypes
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields

import torch

from .native import native

# Metal's codes, with the descriptions that Macs are reported to give.
OUT_OF_MEMORY = 8, "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
TIMEOUT = 2, "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"


@dataclass(frozen=True)
class Counters:
    """Totals for the process. Subtract an earlier reading to get what happened since."""

    compiles: int  # Sources, failed ones too.
    dispatches: int  # Encoded.
    executions: int  # Run.
    commits: int  # Those that did not wait.
    waits: int  # Synchronisations, those of copies and fallbacks too.
    fallbacks: int  # ATen ops run on the CPU.
    allocations: int
    encoders: int
    ended_encoders: int
    host_waits: int  # The waits that a Mac would make too: not those of fallbacks.
    handlers: int  # Added to command buffers.
    aborts: int  # Command buffers.

    def __sub__(self, earlier):
        return Counters(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


def counters() -> Counters:
    return Counters(*(ctypes.c_int64 * len(fields(Counters))).in_dll(native(), "fake_mps_counters"))


@contextmanager
def kernels_off():
    """Dispatches are checked, counted and dropped, and new buffers are not filled."""
    switch = ctypes.c_bool.in_dll(native(), "fake_mps_kernels_off")
    before, switch.value = switch.value, True
    try:
        yield
    finally:
        switch.value = before


@contextmanager
def aborting(error=TIMEOUT, after=0, count=1):
    """Of the command buffers that run launches or copies meanwhile, `count` fail and run none."""
    code, description = error
    native().fake_mps_abort(after, count, code, description.encode())
    try:
        yield
    finally:
        native().fake_mps_abort(0, 0, 0, b"")


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU copy of what the tensor's buffer holds now, without running pending work."""
    storage = tensor.untyped_storage()
    address = native().fake_mps_contents(storage.data_ptr())
    contents = (ctypes.c_char * storage.nbytes()).from_address(address)
    flat = torch.frombuffer(contents, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).clone()
