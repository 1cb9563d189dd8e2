"""A process's memory as the system counts it. `Device.peak_growth` counts that in tensors."""

import ctypes
import platform
import re
import resource
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

from .._device.device import Run

_Result = TypeVar("_Result")
_SELF = Path("/proc/self")


def _status_bytes(fields: str) -> int:
    status = (_SELF / "status").read_text()
    return 1024 * sum(map(int, re.findall(rf"(?:{fields}):\s*(\d+)", status)))


def peak_bytes() -> int:
    """Of resident pages so far, those mapped from files included."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts at the parent's peak.
    return _status_bytes("VmHWM")


def resident_bytes() -> int:
    """At present; or on a Mac, which keeps no such count for Python to read, at the peak."""
    return peak_bytes() if sys.platform == "darwin" else _status_bytes("VmRSS")


def in_new_process(measure: Callable[[], _Result]) -> _Result:
    """A process has one peak, so each measurement of it needs its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure).result()


def can_reset_peak() -> bool:
    return platform.libc_ver()[0] == "glibc"


def resident_growth(run: Run) -> int:
    """The most that resident pages grow by during the run. Needs `can_reset_peak`."""
    ctypes.CDLL(None).malloc_trim(0)
    (_SELF / "clear_refs").write_text("5")
    before = peak_bytes()
    run()
    return peak_bytes() - before


def unmapped_growth(run: Run) -> int:
    """The same with mapped files aside. Linux keeps no peak of that, so it is sampled."""
    samples, done = [_status_bytes("RssAnon|RssShmem")], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(_status_bytes("RssAnon|RssShmem"))

    threading.Thread(target=watch, daemon=True).start()
    try:
        run()
    finally:
        done.set()
    return max(samples) - samples[0]


def library_bytes() -> int:
    """Resident pages of shared libraries' files, where the system tells."""
    maps, total, is_library = _SELF / "smaps", 0, False
    for line in maps.read_text().splitlines() if maps.exists() else ():
        name, *fields = line.split()
        if not name.endswith(":"):
            is_library = ".so" in Path(fields[-1]).suffixes
        elif is_library and name == "Rss:":
            total += 1024 * int(fields[0])
    return total
