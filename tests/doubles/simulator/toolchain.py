"""Finding clang, and building the simulator's own C++."""

import functools
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.builds import digest, kept, version_of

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
def fingerprint() -> str:
    """Changes with clang and with the simulator, whose Python holds the flags and the checks."""
    return digest(version_of(CLANG), PACKAGE)


def _build_native(name: str, sources: list[str], *flags: str) -> Path:
    def build(output):
        try:
            paths = [NATIVE / source for source in sources]
            clang(*_NATIVE_FLAGS, *flags, *paths, f"-Wl,-soname,{output.name}", "-o", output)
        except CompileError as error:
            raise RuntimeError(f"cannot build the simulator's {name}:\n{error}") from None

    require_tools()
    return kept(name, [fingerprint()], build)


def scheduler_library() -> Path:
    """The shared library that implements native/scheduler.h, with no sanitizer."""
    return _build_native("scheduler.so", _SCHEDULER_SOURCES, "-shared", "-fPIC")


def driver_program() -> Path:
    """The child process. It carries the sanitizers' runtime, but only kernels are instrumented."""
    flags = ["-fsanitize=address", f"-fsanitize-ignorelist={NATIVE / 'uninstrumented.txt'}"]
    return _build_native("driver", _DRIVER_SOURCES, *flags, "-rdynamic")
