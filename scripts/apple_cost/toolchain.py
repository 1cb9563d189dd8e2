"""Metal text -> C++ -> LLVM IR -> SPIR-V -> Mesa's listing, with what set-up.sh unpacks."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_metalq._plan.launch import Kernel
from torch_metalq._plan.source import inline_includes

from . import llvm_ir
from .translate import to_cpp

DEFAULT_FOLDER = Path.home() / ".cache" / "agx-cost"

_HERE = Path(__file__).resolve().parent
_LLVM = "usr/lib/llvm-19/bin"
_CLANG = f"{_LLVM}/clang --target=spir64 -x c++ -std=c++17 -nostdinc -w"
_EMIT_IR = (
    f"{_CLANG} -S -emit-llvm -O2 -Xclang -disable-llvm-passes -fno-exceptions -fno-builtin "
    "-fno-math-errno -fno-strict-aliasing -fno-threadsafe-statics -fconvergent-functions "
    "-fdelayed-template-parsing -Wno-c++11-narrowing -Xclang -cl-single-precision-constant "
    "-ffp-contract=fast"
)
_OPTIMIZE = (
    f"{_LLVM}/opt -S -internalize-public-api-list=entry -inline-threshold=1000000 "
    "-unroll-threshold=4000 -unroll-max-iteration-count-to-analyze=64 -vectorize-loops=0 "
    "-vectorize-slp=0 -assume-default-is-flat-addrspace -passes=internalize,default<O2>,"
    "function(infer-address-spaces,early-cse,load-store-vectorizer,instcombine<no-verify-fixpoint>)"
)
# Mesa's OpenCL, on a mock M1 that accepts everything and runs nothing.
_MOCK_GPU = "libasahi_noop_drm_shim.so"
_MESA_SETTINGS = {
    "OCL_ICD_VENDORS": "libRusticlOpenCL.so.1",
    "RUSTICL_ENABLE": "asahi",
    "RUSTICL_DEBUG": "no_variants",
    "AGX_MESA_DEBUG": "shaders,shaderdb",
}
# What build_kernels.c prints before each kernel.
_NEXT_KERNEL = "\nBuilding "


def _edit(path: Path, change: Callable[[str], str]) -> None:
    path.write_text(change(path.read_text()))


class Toolchain:
    def __init__(self, folder: Path) -> None:
        """Fetches it into `folder`, unless it is there."""
        self._folder = folder.absolute()
        self._root = self._folder / "root"
        if not (self._folder / "versions.txt").exists():
            print(f"Fetching Mesa and clang, half a gigabyte, into {folder}", file=sys.stderr)
            if subprocess.run([_HERE / "set-up.sh", self._folder]).returncode:
                raise RuntimeError(f"the toolchain could not be set up in {folder}")
        self._libraries = next(self._root.glob("usr/lib/*-linux-gnu"))

    def versions(self) -> dict[str, str]:
        lines = (self._folder / "versions.txt").read_text().splitlines()
        packages = dict(line.split() for line in lines)
        return {"mesa": packages["mesa-opencl-icd"], "clang": packages["clang-19"]}

    def _run(self, command: str, *arguments: str | Path) -> str:
        program, *options = command.split()
        return self._execute(self._root / program, *options, *arguments)

    def _execute(self, program: Path, *arguments: str | Path, preload: str = "") -> str:
        """Under the toolchain's own loader, since its C library may be newer than the system's."""
        loader = next(self._libraries.glob("ld-linux*"))
        done = subprocess.run(
            [loader, "--library-path", self._libraries, "--preload", preload, program, *arguments],
            cwd=self._root,
            env={**_MESA_SETTINGS, "MESA_SHADER_CACHE_DIR": str(self._folder / "cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            complaint = done.stdout.rpartition(_NEXT_KERNEL)[2][:6000]
            raise RuntimeError(f"{program.name} failed:\n{complaint}")
        return done.stdout

    def _to_spirv(self, kernel: Kernel, scratch: Path) -> Path:
        metal, cpp, ir, bitcode, spirv = (
            scratch / f"{kernel.name}.{suffix}" for suffix in ("metal", "cpp", "ll", "bc", "spv")
        )
        metal.write_text(inline_includes(kernel, "portable"))
        self._run(f"{_CLANG} -E -P", "-I", _HERE / "include", metal, "-o", cpp)
        _edit(cpp, lambda text: to_cpp(text, kernel))
        self._run(_EMIT_IR, cpp, "-o", ir)
        _edit(ir, lambda text: llvm_ir.to_kernel_ir(text, kernel.threads))
        self._run(_OPTIMIZE, ir, "-o", ir)
        _edit(ir, llvm_ir.with_vector_copies)
        self._run(f"{_LLVM}/opt -S -passes=sroa", ir, "-o", ir)
        _edit(ir, llvm_ir.for_mesa)
        self._run(f"{_LLVM}/llvm-as", ir, "-o", bitcode)
        self._run("usr/bin/llvm-spirv-19 --spirv-max-version=1.4", bitcode, "-o", spirv)
        return spirv

    def listings(self, kernels: Sequence[Kernel]) -> list[str]:
        """What Mesa prints of each. It takes longer to start than to compile one."""
        with tempfile.TemporaryDirectory() as scratch:
            builder = Path(scratch, "build-kernels")
            linking = (str(self._libraries / "libOpenCL.so.1"), "-Wl,--allow-shlib-undefined")
            subprocess.run(["cc", "-o", builder, _HERE / "build_kernels.c", *linking], check=True)
            files = [self._to_spirv(kernel, Path(scratch)) for kernel in kernels]
            return self._execute(builder, *files, preload=_MOCK_GPU).split(_NEXT_KERNEL)[1:]
