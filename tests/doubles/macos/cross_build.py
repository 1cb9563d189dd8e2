"""Runs the package's own build as a Mac would, so the flags are never written out a second time."""

import inspect
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

from tests.support.builds import kept, version_of
from tests.support.tools import require_tool
from torch_metalq._base.native_build import NativeLibrary, compile_library

from . import wheels
from .mach_o import MachO

FRAMEWORKS = Path(__file__).with_name("frameworks")

_TOOLS = ("clang++-19", "ld64.lld-19")
_STAND_IN = Path(__file__).with_name("stand_in")
# What a libc++ that is installed keeps in <__config_site>.
_LIBCXX_SETTINGS = (
    "-D_LIBCPP_ABI_VERSION=1",
    "-D_LIBCPP_ABI_NAMESPACE=__1",
    "-D_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "-D_LIBCPP_PSTL_BACKEND_SERIAL",
)


def cross_built(library: NativeLibrary, torch_version: str) -> MachO:
    """One of the package's own libraries, built again only when something that it needs changes."""
    tools = [version_of(require_tool(tool)) for tool in _TOOLS]
    builder = Path(inspect.getfile(compile_library))
    build_code = [builder, builder.with_name("compile_script.py")]
    inputs = [library.file_name(), torch_version, *tools, *build_code, Path(__file__).parent]
    return MachO(kept("macos.so", inputs, lambda path: cross_build(library, torch_version, path)))


def cross_build(library: NativeLibrary, torch_version: str, target: Path) -> None:
    """Build `library` as the file `target`. Raises NativeBuildError, even for a warning."""
    environment = {
        "CXX": str(_write_compiler(target.parent)),
        "MACOS_TORCH": str(wheels.macos_torch(torch_version)),
        # ccache cannot see the flags inside our compiler script.
        "TORCH_NO_COMPILER_WRAPPER": "1",
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "path", [str(_STAND_IN), *sys.path]),
    ):
        compile_library(library, target, log=target.with_suffix(".log"))


def _write_compiler(folder: Path) -> Path:
    """A script that plays a Mac's `c++`: it adds a target, system folders and warnings."""
    clang, linker = map(require_tool, _TOOLS)
    runtime = wheels.system_runtime()
    command = [
        *(clang, "-target", "arm64-apple-macos14.0", "-Wall", "-Wextra", "-Werror"),
        # Compiling and linking each use only some of what follows.
        "--start-no-unused-arguments",
        *("-nostdlibinc", "-nostdinc++", *_LIBCXX_SETTINGS),
        *("-isystem", runtime / "libcxx/include", "-isystem", runtime / "libcxxabi/include"),
        *("-idirafter", runtime / "libc/include/any-macos-any", "-F", FRAMEWORKS),
        *("-fuse-ld=lld", f"--ld-path={linker}", "-Wl,-fatal_warnings"),
        *("-nostdlib++", "-L", runtime / "libc/darwin"),
        "--end-no-unused-arguments",
    ]
    script = folder / "clang++"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script
