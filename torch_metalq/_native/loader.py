"""Loads a library: the one built at install time, else the cached one, else a new build."""

import sys
from pathlib import Path

import filelock
import torch

from .compiler import compile_library, remove_abandoned_work
from .library import NativeBuildError, NativeLibrary
from .paths import cache_dir

# Where setup.py puts what it builds.
PREBUILT_DIR = Path(__file__).resolve().parent

_LOCK_TIMEOUT_SECONDS = 600


def load_library(library: NativeLibrary) -> Path:
    """Load `library` into this process, building it first if need be, and return its file."""
    try:
        name = library.file_name()
        cached = cache_dir() / "native" / name
        for path in (PREBUILT_DIR / name, cached):
            if path.exists() and _loads(path):
                return path
        _build_once(library, cached)
        torch.ops.load_library(str(cached))
    except OSError as error:
        raise NativeBuildError(
            f"could not build or load {library.name} in {cache_dir()} (TORCH_METALQ_CACHE sets "
            f"another folder): {error.__cause__ or error}"
        ) from error
    return cached


def _loads(path: Path) -> bool:
    """False for a damaged file, or one built on a system with newer libraries."""
    try:
        torch.ops.load_library(str(path))
    except OSError:
        return False
    return True


def _build_once(library: NativeLibrary, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its holder dies, however it dies.
    lock = filelock.FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        _tell(f"waiting for another process to build {library.name}")
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            _tell("that build seems stuck")
    try:
        if target.exists() and _loads(target):
            return
        if lock.is_locked:
            remove_abandoned_work(target)
        _tell(f"building {library.name}; this happens once and takes about half a minute")
        compile_library(library, target, log=target.with_suffix(".log"))
    finally:
        lock.release()


def _tell(message: str) -> None:
    print(f"torch-metalq: {message}", file=sys.stderr, flush=True)
