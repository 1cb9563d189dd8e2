"""Reads that worker threads take up, or else the thread that needs them."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import cache
from queue import SimpleQueue

# An SSD needs several requests in flight to reach its speed.
_THREADS = 4


class Read:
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


def _serve(queue: SimpleQueue[Read]) -> None:
    while True:
        queue.get().attempt()


@cache
def _queue_of(process: int) -> SimpleQueue[Read]:
    """By process, because a forked child has none of its parent's threads."""
    queue: SimpleQueue[Read] = SimpleQueue()
    for _ in range(_THREADS):
        threading.Thread(target=_serve, args=[queue], name="metalq-experts", daemon=True).start()
    return queue


def start(reads: Iterable[Read]) -> None:
    queue = _queue_of(os.getpid())
    for read in reads:
        queue.put(read)
