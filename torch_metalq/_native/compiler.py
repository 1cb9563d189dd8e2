"""Compiles a library with torch.utils.cpp_extension, and publishes it whole or not at all."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from .library import NativeBuildError, NativeLibrary


def compile_library(library: NativeLibrary, target: Path, log: Path) -> None:
    """Build `library` as the file `target`, with the compiler's output in `log`."""
    environment = _build_environment()
    sources = [str(library.root / source) for source in library.sources]
    request = [library.name, sources, library.compile_flags, library.link_flags]
    script = Path(__file__).with_name("compile_script.py")
    # A fresh folder never holds the lock file that cpp_extension leaves when it is killed. A child
    # process keeps the changed PATH, and the library's registrations, out of this one.
    with tempfile.TemporaryDirectory(prefix=_work_prefix(target), dir=target.parent) as folder:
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
