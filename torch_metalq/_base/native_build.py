"""Builds a C++ library against the user's torch, keeps it by the hash of its sources, and loads it.

A library built at install time comes first, then a cached one, then a new build.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from . import disk_cache
from .settings import cache_dir
from .text import note

# Where setup.py puts what it builds.
PREBUILT_DIR = Path(__file__).resolve().parent
_SECTION = "native"
_LOCK_TIMEOUT_SECONDS = 600
_SOURCE_SUFFIXES = {".cpp", ".h", ".mm"}


class NativeBuildError(RuntimeError):
    """Native code could not be built or loaded."""


@dataclass(frozen=True)
class NativeLibrary:
    """A shared library that registers its kernels with torch when it is loaded."""

    name: str
    root: Path
    # Relative to root. Every source and header in `folders` counts towards the key.
    sources: tuple[str, ...]
    folders: tuple[str, ...]
    compile_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    # The name and text of each file that the build writes: sources, and "generated/<name>" headers.
    generated: tuple[tuple[str, str], ...] = ()

    def prepare(self, folder: Path) -> tuple[list[str], list[str]]:
        """Write the generated files under `folder`. Returns all the sources, and their flags."""
        generated = folder / "generated"
        generated.mkdir()
        for name, text in self.generated:
            (generated / name).write_text(text)
        sources = [*(self.root / name for name in self.sources), *sorted(generated.glob("*.cpp"))]
        return list(map(str, sources)), [*self.compile_flags, f"-I{self.root}", f"-I{folder}"]

    def file_name(self) -> str:
        """A name that changes with anything the binary depends on, and not with where it is."""
        facts = (
            (str(torch.__version__), torch.version.git_version, sys.platform, platform.machine()),
            (self.sources, self.compile_flags, self.link_flags, self.generated),
            self._source_hashes(),
        )
        return f"{self.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}.so"

    def _source_hashes(self) -> list[tuple[str, str]]:
        return sorted(
            (path.relative_to(self.root).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest())
            for folder in self.folders
            for path in (self.root / folder).rglob("*")
            if path.suffix in _SOURCE_SUFFIXES
        )


def load_library(library: NativeLibrary) -> Path:
    """Load `library` into this process, building it first if need be, and return its file."""
    try:
        name = library.file_name()
        prebuilt, cached = PREBUILT_DIR / name, cache_dir() / _SECTION / name
        # No digest is kept of this one, since packagers strip and sign what they install.
        if prebuilt.exists() and _loads(prebuilt):
            return prebuilt
        if _is_as_built(cached) and _loads(cached):
            return cached
        _build_once(library, cached)
        torch.ops.load_library(str(cached))
    except OSError as error:
        raise NativeBuildError(
            f"could not build or load {library.name} in {cache_dir()} (TORCH_METALQ_CACHE sets "
            f"another folder): {error.__cause__ or error}"
        ) from error
    return cached


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _is_as_built(cached: Path) -> bool:
    """Loading a library that is cut short or damaged can kill the process."""
    try:
        return disk_cache.load(_SECTION, cached.name) == _digest(cached)
    except OSError:
        return False


def _loads(path: Path) -> bool:
    """False for a file that is no library, or one built on a system with newer libraries."""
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
        if _is_as_built(target) and _loads(target):
            return
        if lock.is_locked:
            remove_abandoned_work(target)
        _tell(f"building {library.name}; this happens once and takes about half a minute")
        compile_library(library, target, log=target.with_suffix(".log"))
        disk_cache.store(_SECTION, target.name, _digest(target))
    finally:
        lock.release()


def _tell(message: str) -> None:
    note(f"torch-metalq: {message}")


def compile_library(library: NativeLibrary, target: Path, log: Path) -> None:
    """Build `library` as the file `target`, with the compiler's output in `log`."""
    environment = _build_environment()
    script = Path(__file__).with_name("compile_script.py")
    # A fresh folder never holds the lock file that cpp_extension leaves when it is killed. A child
    # process keeps the changed PATH, and the library's registrations, out of this one.
    with tempfile.TemporaryDirectory(prefix=_work_prefix(target), dir=target.parent) as folder:
        request = [library.name, *library.prepare(Path(folder)), library.link_flags]
        with log.open("wb") as output:
            status = subprocess.call(
                [sys.executable, "-P", script, json.dumps(request)],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        if status != 0:
            cause = _first_error(log) or f"the build ended with status {status}"
            raise NativeBuildError(f"could not build {library.name}: {cause} (the log is {log})")
        built = Path(folder, f"{library.name}.so")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(target)


def remove_abandoned_work(target: Path) -> None:
    """Delete what killed builds of `target` left. No build of it may be wanted meanwhile."""
    for folder in target.parent.glob(f"{_work_prefix(target)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _work_prefix(target: Path) -> str:
    return f"{target.stem}.work-"


def _build_environment() -> dict[str, str]:
    # pip puts ninja beside Python, which is on PATH only while the environment is activated.
    scripts = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
    ]
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *scripts])
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler, path=path):
        remedy = "run `xcode-select --install`" if sys.platform == "darwin" else "install g++"
        raise NativeBuildError(f"no C++ compiler: {compiler!r} was not found; {remedy} or set CXX")
    # Without the command line tools, macOS has a `c++` that only offers to install them.
    if sys.platform == "darwin" and "CXX" not in os.environ and not _has_command_line_tools(path):
        raise NativeBuildError("no C++ compiler; run `xcode-select --install` or set CXX")
    if not shutil.which("ninja", path=path):
        raise NativeBuildError("ninja was not found; run `pip install ninja`")
    # The child must import the same torch as this process.
    imports = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PATH": path, "PYTHONPATH": imports}


def _has_command_line_tools(path: str) -> bool:
    program = shutil.which("xcode-select", path=path)
    return not program or subprocess.run([program, "-p"], capture_output=True).returncode == 0


def _first_error(log: Path) -> str | None:
    lines = log.read_text(errors="replace").splitlines()
    return next((line.strip() for line in lines if "error:" in line.lower()), None)
