"""Builds the fake, and the product's bridge against it."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.doubles import simulator
from tests.doubles.simulator import toolchain
from tests.support.builds import kept
from torch_metalq._base.native_build import NativeLibrary

_PACKAGE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent

_FLAGS = [
    *("-std=c++20", "-O2", "-fPIC", "-Wall", "-Wextra", "-Werror"),
    *("-isystem", _TORCH / "include", "-I", _PACKAGE / "include"),
    # Later versions mangle some templates otherwise than the GCC that built torch.
    "-fclang-abi-compat=17",
]
_OBJECTIVE_FLAGS = ["-x", "objective-c++", "-fobjc-runtime=gcc", "-fblocks"]
_LINK_FLAGS = [
    *("-shared", "-Wl,--no-undefined", "-Wl,-rpath,$ORIGIN"),
    *("-L", _TORCH / "lib", "-lc10", "-ltorch_cpu", "-lobjc"),
]


def missing_tools() -> list[str]:
    """What must be installed before the fake can be built, by Debian's package names."""
    if missing := simulator.missing_tools():
        return missing
    found = {
        "libobjc-12-dev": Path(toolchain.clang("--print-file-name=libobjc.so").strip()).is_file(),
        "binutils": shutil.which("objcopy"),
    }
    return [package for package, present in found.items() if not present]


def fake_library() -> Path:
    """Metal, Foundation, the stream and the ATen kernels, in one shared library."""
    # One unit a language, because parsing torch's headers is most of the work.
    units = [sorted(_PACKAGE.glob("aten/*.cpp")), sorted(_PACKAGE.glob("metal/*.mm"))]
    sources = [_PACKAGE / folder for folder in ("aten", "include", "metal")]
    flags = ["-Wno-unused-parameter"]
    return _library("fake_mps.so", sources, units, flags, simulator.scheduler_library())


def bridge_library(library: NativeLibrary) -> Path:
    """The product's own sources and compile flags, with the fake in place of the frameworks."""
    units = [[library.root / source] for source in library.sources]
    return _library(
        "bridge.so", [library.file_name()], units, library.compile_flags, fake_library()
    )


def _library(name: str, sources: list, units: list[list[Path]], flags, dependency: Path) -> Path:
    def build(output):
        objects = [output.with_name(f"{index}.o") for index in range(len(units))]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda unit, target: _compile(unit, flags, target), units, objects))
        soname = f"-Wl,-soname,{output.name}"
        toolchain.clang(*objects, dependency, *_LINK_FLAGS, soname, "-o", output)

    # The dependency's name holds its own hash, and so clang's version and the simulator's headers.
    inputs = [
        *sources,
        dependency.name,
        Path(__file__),
        torch.__version__,
        torch.version.git_version,
    ]
    try:
        return kept(name, inputs, build)
    except simulator.CompileError as error:
        # Not the product's NativeBuildError, to which it would answer by falling back.
        raise AssertionError(f"cannot build {name}:\n{error}") from None


def _compile(sources: list[Path], flags, output: Path) -> None:
    objective = sources[0].suffix == ".mm"
    language = _OBJECTIVE_FLAGS if objective else ["-x", "c++"]
    unit = "".join(f'#include "{source}"\n' for source in sources)
    toolchain.clang(*language, *_FLAGS, *flags, "-c", "-", "-o", output, stdin=unit)
    if objective:
        # Under GCC's Objective-C personality, C++ exceptions skip catch blocks and destructors.
        rename = "__gnu_objc_personality_v0=__gxx_personality_v0"
        subprocess.run(["objcopy", "--redefine-sym", rename, output], check=True)
