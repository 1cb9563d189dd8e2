"""Reads a batch of experts into slots on worker threads, while the batch before it is computed."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from .._device import device_for
from .files import PAGE, StoredLayer

# An SSD needs several requests in flight to reach its speed.
_THREADS = 4
# Few enough that a prompt's reads overlap with its products.
_MOST_IN_A_BATCH = 16
# On a Mac, staging comes out of the same memory as the budget.
_BUDGET_PER_STAGING_BYTE = 16
# Copying this much from the file cache costs less than waking workers and running a second wave.
_MOST_BYTES_AT_ONCE = 8 << 20

# In the form that its loader writes to.
Slot = Any


class _Read:
    """Runs at most once. Nothing waits for a thread that has not started it, so nothing hangs."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def attempt(self) -> None:
        with self._lock:
            work, self._work = self._work, None
            try:
                if work is not None:
                    work()
            except Exception as error:
                self._error = error

    def finish(self) -> None:
        self.attempt()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Once this returns, the read writes nothing more."""
        with self._lock:
            self._work = None


def _serve(queue: SimpleQueue[_Read]) -> None:
    while True:
        queue.get().attempt()


@cache
def _queue_of(process: int) -> SimpleQueue[_Read]:
    """By process, because a forked child has none of its parent's threads."""
    queue: SimpleQueue[_Read] = SimpleQueue()
    for _ in range(_THREADS):
        threading.Thread(target=_serve, args=[queue], name="metalq-experts", daemon=True).start()
    return queue


def _hand_to_workers(reads: Iterable[_Read]) -> None:
    queue = _queue_of(os.getpid())
    for read in reads:
        queue.put(read)


def page_aligned(rows: int, row_bytes: int, device: torch.device, pinned: bool = False) -> Tensor:
    """A GPU's allocator does its own aligning, and Metal shows no address."""
    size, slack = rows * row_bytes, 0 if device_for(device).is_gpu else PAGE
    # Or it could not be written to outside that mode.
    with torch.inference_mode(False):
        memory = torch.empty(size + slack, dtype=torch.uint8, device=device, pin_memory=pinned)
        start = -memory.data_ptr() % PAGE if slack else 0
        return memory[start : start + size].view(rows, row_bytes)


def _rows_of(buffer: Tensor) -> list[memoryview]:
    memory, size = buffer.numpy().reshape(-1).data, buffer.shape[1]
    return [memory[start : start + size] for start in range(0, len(memory), size)]


class Loader:
    """For the CPU: reads go straight into the slots."""

    batch = _MOST_IN_A_BATCH

    def __init__(self) -> None:
        self._reads: list[_Read] = []

    def _read(
        self, layer: StoredLayer, experts: Sequence[int], places: Sequence[memoryview]
    ) -> None:
        pairs = zip(experts, places, strict=False)
        # Noted before any starts, so that an interruption cannot lose track of one.
        self._reads = [_Read(partial(layer.read, *pair)) for pair in pairs]
        _hand_to_workers(self._reads)

    def begin(self, ids: Tensor) -> list[list[int]]:
        """A layer's call, with the experts that its tokens chose."""
        self._abandon()
        return ids.tolist()

    def send(self, table: Tensor) -> Tensor:
        """A table of slots as a wave will read it, until the host fills that table anew."""
        return table

    def slots_in(self, buffer: Tensor) -> Sequence[Slot]:
        return _rows_of(buffer)

    def load_at_once(
        self, layer: StoredLayer, experts: Sequence[int], slots: Sequence[Slot]
    ) -> bool:
        """On this thread, if that is quick. If not, `start` must follow."""
        is_small = len(experts) * layer.expert_bytes <= _MOST_BYTES_AT_ONCE
        return is_small and layer.read_if_cached(experts, slots)

    def start(self, layer: StoredLayer, experts: Sequence[int], slots: Sequence[Slot]) -> None:
        self._read(layer, experts, slots)

    def finish(self) -> None:
        # The workers take them from the other end.
        for read in reversed(self._reads):
            read.finish()
        self._reads = []

    def _abandon(self) -> None:
        """Ends whatever a call that failed or was interrupted has left under way."""
        for read in self._reads:
            read.cancel()
        self._reads = []


def _outlast_copies(device: torch.device, *sources: object) -> None:
    torch.accelerator.synchronize(device)


class StagedLoader(Loader):
    """For a GPU: workers fill host memory, and only the calling thread touches the device.

    Reading the ids is the one wait that a call needs, and it ends all the copies of the call
    before. A call waits again only to fill the staging a second time, which no single token needs.
    """

    def __init__(self, device: torch.device, slot_bytes: int, budget: int, top_k: int) -> None:
        super().__init__()
        self._device, self._hardware = device, device_for(device)
        affordable = budget // (_BUDGET_PER_STAGING_BYTE * slot_bytes)
        self.batch = max(min(affordable, _MOST_IN_A_BATCH), top_k, 2)
        pinned = self._hardware.copies_from_pinned_memory
        staging = page_aligned(self.batch, slot_bytes, torch.device("cpu"), pinned)
        self._staging = staging.unbind()
        self._places = _rows_of(staging)
        self._slots: Sequence[Tensor] = ()
        # What queued copies may still read, and the stream that they are on.
        self._is_staging_in_use = False
        self._tables: list[Tensor] = []
        self._stream = torch.accelerator.current_stream(device)
        if not pinned:
            # Before torch 2.13, a pending copy to MPS does not keep its source alive.
            weakref.finalize(self, _outlast_copies, device, staging, self._tables).atexit = False

    def _wait_for_device(self) -> None:
        # Unlike torch.mps.synchronize before torch 2.13, this lets other threads run meanwhile.
        torch.accelerator.synchronize(self._device)

    def _release_sources(self) -> None:
        self._is_staging_in_use = False
        self._tables.clear()

    def begin(self, ids: Tensor) -> list[list[int]]:
        tokens = super().begin(ids)
        stream = torch.accelerator.current_stream(self._device)
        # Reading the ids has waited for their own stream alone.
        if ids.device != self._device or stream != self._stream:
            self._wait_for_device()
        self._stream = stream
        self._release_sources()
        return tokens

    def send(self, table: Tensor) -> Tensor:
        self._tables.append(kept := table.clone())
        self._hardware.watch_work()
        return kept.to(self._device, non_blocking=True)

    def slots_in(self, buffer: Tensor) -> Sequence[Slot]:
        return buffer.unbind()

    def load_at_once(
        self, layer: StoredLayer, experts: Sequence[int], slots: Sequence[Slot]
    ) -> bool:
        """Never: the host's cores are free to read while the GPU runs the hits."""
        return False

    def start(self, layer: StoredLayer, experts: Sequence[int], slots: Sequence[Slot]) -> None:
        # This also ends the waves that read these slots, which torch might overwrite at once.
        if experts and self._is_staging_in_use:
            self._wait_for_device()
            self._release_sources()
        self._slots = slots
        self._read(layer, experts, self._places)

    def finish(self) -> None:
        super().finish()
        self._is_staging_in_use = True
        for slot, staged in zip(self._slots, self._staging, strict=False):
            self._hardware.watch_work()
            slot.copy_(staged[: len(slot)], non_blocking=True)
