"""Finding clang, building the simulator's own C++, and the cache on disk."""

import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from .errors import CompileError, MissingToolError

PACKAGE = Path(__file__).parent
NATIVE = PACKAGE / "native"
CLANG = "clang++-19"  # The language check reads this version's syntax tree.

_SCHEDULER_SOURCES = ["scheduler.cpp", "fiber.cpp"]
_DRIVER_SOURCES = [*_SCHEDULER_SOURCES, "driver.cpp", "guarded_buffer.cpp", "access_checks.cpp"]
# The scheduler follows frame pointers to tell call sites apart.
_NATIVE_FLAGS = ["-std=c++17", "-O2", "-fno-omit-frame-pointer", "-Wall", "-Wextra", "-Werror"]


def missing_tools() -> list[str]:
    """What must be installed before the simulator can run, by Debian's package names."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return ["Linux on x86-64 or AArch64"]
    if not shutil.which(CLANG):
        return ["clang-19", "libclang-rt-19-dev"]
    return [] if builtins_library().exists() else ["libclang-rt-19-dev"]


def require_tools() -> None:
    if missing := missing_tools():
        raise MissingToolError(f"the Metal simulator needs {' and '.join(missing)}")


def clang(*arguments: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    command = [CLANG, "-fno-color-diagnostics", "-ferror-limit=5", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=cwd)
    if done.returncode != 0:
        raise CompileError(done.stderr)
    return done.stdout


@functools.cache
def builtins_library() -> Path:
    """compiler-rt's archive, which rounds to bfloat. It ships with the sanitizers."""
    return Path(clang("--rtlib=compiler-rt", "--print-libgcc-file-name").strip())


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256(clang("--version").encode())
    headers = filter(Path.is_file, PACKAGE.glob("include/**/*"))
    for path in sorted([*PACKAGE.glob("*.py"), *headers, *NATIVE.glob("*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cache_directory() -> Path:
    """A new one for each change to clang or to the simulator."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return root / "torch_metalq" / "simulator" / _fingerprint()


def cached(name: str, build) -> Path:
    """The cache's file `name`, made by `build(path)` unless some process has made it.

    The lock dies with its holder, and the file appears whole or not at all.
    """
    target = cache_directory() / name
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            # Named for this process: the compiler of a killed one may still be writing.
            partial = Path(f"{target}.{os.getpid()}.partial")
            build(partial)
            partial.replace(target)
    return target


def _build_native(name: str, sources: list[str], *flags: str) -> Path:
    def build(output):
        try:
            clang(*_NATIVE_FLAGS, *flags, *(NATIVE / source for source in sources), "-o", output)
        except CompileError as error:
            raise RuntimeError(f"cannot build the simulator's {name}:\n{error}") from None

    require_tools()
    return cached(name, build)


def scheduler_library() -> Path:
    """The shared library that implements native/scheduler.h, with no sanitizer."""
    name = "libmetal_scheduler.so"
    return _build_native(name, _SCHEDULER_SOURCES, "-shared", "-fPIC", f"-Wl,-soname,{name}")


def driver_program() -> Path:
    """The child process. It carries the sanitizers' runtime, but only kernels are instrumented."""
    flags = ["-fsanitize=address", f"-fsanitize-ignorelist={NATIVE / 'uninstrumented.txt'}"]
    return _build_native("driver", _DRIVER_SOURCES, *flags, "-rdynamic")
