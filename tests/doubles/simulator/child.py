"""The sanitized child process, and this side of the protocol in native/driver.cpp."""

import atexit
import contextlib
import os
import re
import shutil
import signal
import struct
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import KernelFault
from .toolchain import driver_program
from .views import View

SCHEDULES = ("forward", "reverse")

_SYMBOLIZERS = ("llvm-symbolizer-19", "llvm-symbolizer", "addr2line")


@dataclass(frozen=True)
class Launch:
    library: Path
    groups: tuple[int, int, int]
    threads: tuple[int, int, int]
    views: list[View]
    bindings: list[int]  # The view bound to each buffer.
    timeout: int


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


def _environment() -> dict[str, str]:
    # Without a symbolizer a report has addresses in place of the shader's lines.
    symbolizer = next(filter(None, map(shutil.which, _SYMBOLIZERS)), "")
    common = f"external_symbolizer_path={symbolizer}"
    return os.environ | {
        # ASan's fake stacks know nothing of fibers.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:detect_stack_use_after_return=0",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
    }


class _Child:
    def __init__(self):
        self.owner = os.getpid()
        self._report = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        self._process = subprocess.Popen(
            [driver_program()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._report,
            env=_environment(),
        )

    def run(self, launch: Launch, schedule: str) -> dict[int, torch.Tensor]:
        try:
            self._send(launch, schedule)
            (written,) = self._receive(torch.empty(1, dtype=torch.int64)).tolist()
            return {
                index: self._receive(
                    torch.empty(len(view.run_offsets), view.run_bytes, dtype=torch.uint8)
                )
                for index, view in enumerate(launch.views)
                if written >> index & 1
            }
        except (BrokenPipeError, EOFError):
            raise KernelFault(f"{schedule} schedule: {self._last_words(launch)}") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._report):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def _send(self, launch: Launch, schedule: str) -> None:
        write = self._process.stdin.write
        path = os.fsencode(launch.library)
        write(_words(len(path)) + path)
        write(_words(*launch.groups, *launch.threads, SCHEDULES.index(schedule), launch.timeout))
        write(_words(len(launch.views)))
        for view in launch.views:
            write(_words(view.address % 16, view.run_bytes, len(view.run_offsets)))
            write(view.run_offsets.numpy())
            write(view.read().flatten().numpy())
        write(_words(len(launch.bindings), *launch.bindings))
        self._process.stdin.flush()

    def _receive(self, into: torch.Tensor) -> torch.Tensor:
        if self._process.stdout.readinto(into.view(-1).numpy()) != into.nbytes:
            raise EOFError
        return into

    def _last_words(self, launch: Launch) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return f"the kernel did not finish in {launch.timeout} s"
        self._report.seek(0)
        report = self._report.read().decode(errors="replace")
        report = re.sub(r"Shadow bytes around.*", "", report, flags=re.DOTALL).strip()
        return report or f"the simulator exited with status {status}"


_lock = threading.Lock()
_child: _Child | None = None


def run_in_child(launch: Launch, schedule: str) -> dict[int, torch.Tensor]:
    """The new contents of each view that the kernel may write. The tensors are left as they are."""
    global _child
    with _lock:
        if _child is None or _child.owner != os.getpid():
            _child = _Child()
        try:
            return _child.run(launch, schedule)
        except BaseException:
            # After an interrupt too, which leaves the pipes in the middle of a message.
            _stop_child()
            raise


@atexit.register
def _stop_child() -> None:
    global _child
    if _child is not None and _child.owner == os.getpid():
        _child.stop()
    _child = None
