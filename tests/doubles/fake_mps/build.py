"""Builds the fake, and the product's bridge against it, into the simulator's cache."""

import hashlib
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.doubles import simulator
from tests.doubles.simulator import toolchain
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
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version)).encode())
    sources = [path for path in _PACKAGE.rglob("*") if path.suffix in (".h", ".cpp", ".mm")]
    for path in [Path(__file__), *sorted(sources)]:
        digest.update(path.read_bytes())
    name = f"libfake_mps-{digest.hexdigest()[:20]}.so"
    return _library(name, units, ["-Wno-unused-parameter"], simulator.scheduler_library())


def bridge_library(library: NativeLibrary) -> Path:
    """The product's own sources and compile flags, with the fake in place of the frameworks."""
    fake = fake_library()
    units = [[library.root / source] for source in library.sources]
    return _library(f"{fake.stem}-{library.file_name()}", units, library.compile_flags, fake)


def _library(name: str, units: list[list[Path]], flags, dependency: Path) -> Path:
    def build(output):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            objects = [Path(folder, f"{index}.o") for index in range(len(units))]
            list(pool.map(lambda unit, target: _compile(unit, flags, target), units, objects))
            toolchain.clang(*objects, dependency, *_LINK_FLAGS, f"-Wl,-soname,{name}", "-o", output)

    try:
        return toolchain.cached(name, build)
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
