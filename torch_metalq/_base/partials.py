"""The hidden names under which results are written, and the removal of those whose writer died.

A writer holds a lock for as long as its partial exists, and the system frees that when it dies. The
lock is a file of its own, because on an SMB share a locked file cannot be written through a second
descriptor.
"""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Leaves room for the suffixes within the 255 bytes that a name may take.
_NAME_CHARACTERS = 48
_LOCK = ".lock"
_NAME = re.compile(rf"(\.(.+)\.[0-9a-f]{{12}}\.partial)(?:{re.escape(_LOCK)})?", re.DOTALL)
# For writers whose death cannot be seen: those on another machine, or of a release without locks.
_PATIENCE_SECONDS = 7 * 24 * 3600


def _machine() -> bytes:
    return os.fsencode(f"torch-metalq on {os.uname().nodename}")


def _lock_of(partial: Path) -> Path:
    return partial.with_name(partial.name + _LOCK)


def _remove(partial: Path) -> None:
    """The lock goes last, and stays if the rest does."""
    with suppress(OSError):
        if partial.is_dir() and not partial.is_symlink():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)
        _lock_of(partial).unlink(missing_ok=True)


def _is_stale(partial: Path) -> bool:
    paths = filter(os.path.lexists, (partial, _lock_of(partial), *partial.glob("*")))
    return all(time.time() - path.lstat().st_mtime > _PATIENCE_SECONDS for path in paths)


def _remove_if_abandoned(partial: Path, is_for_this_target: bool) -> None:
    try:
        descriptor = os.open(_lock_of(partial), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        # Only its name says that it is ours.
        if is_for_this_target and _is_stale(partial):
            _remove(partial)
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Some shares keep each machine's locks to itself.
        is_from_here = os.read(descriptor, 1024) == _machine()
        if is_from_here or (is_for_this_target and _is_stale(partial)):
            _remove(partial)
    finally:
        os.close(descriptor)


def remove_abandoned(folder: Path, stem: str | None = None) -> None:
    with suppress(OSError):
        matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
        for name, its_stem in {match.groups() for match in matches}:
            with suppress(OSError):
                _remove_if_abandoned(folder / name, its_stem == stem)


@contextmanager
def partial_beside(target: Path) -> Iterator[Path]:
    """Yield an unused name. What has it when the block ends is removed, as are dead writers'."""
    stem = target.name[:_NAME_CHARACTERS]
    remove_abandoned(target.parent, stem)
    partial = target.with_name(f".{stem}.{secrets.token_hex(6)}.partial")
    with _lock_of(partial).open("xb", buffering=0) as lock:
        try:
            # Signed only once it is held, so that it never looks abandoned.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                lock.write(_machine())
            yield partial
        finally:
            _remove(partial)
