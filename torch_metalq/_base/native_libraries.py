"""The three libraries in csrc/, and the instruction sets that the CPU's two are built for."""

import ctypes
import platform
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from .native_build import NativeBuildError, NativeLibrary, load_library
from .settings import source_dir, word

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first, with the features each needs, as Linux names them.
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon_dotprod": ("asimd", "asimddp"),
    "neon": ("asimd",),
    "generic": (),
}
_UNITS = ("ops", "kernels", "cache_kernels", "linear", "experts", "row_kernels")

_lock = threading.Lock()
_loaded_isa: str | None = None


def compile_flags(isa: str, system: str) -> tuple[str, ...]:
    """The flags that build the kernels for `isa` on `system`, a value of sys.platform."""
    if isa.startswith("avx"):
        target = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[isa]]
    elif isa == "neon_dotprod":
        target = ["-mcpu=apple-m1" if system == "darwin" else "-march=armv8.2-a+dotprod"]
    else:
        target = []
    return (
        "-O3",
        "-DNDEBUG",
        "-Wall",
        "-Wextra",
        "-fvisibility=hidden",
        # The kernels fuse where they mean to; elsewhere it would make bits depend on the compiler.
        "-ffp-contract=off",
        f"-DMETALQ_ISA_{isa.upper()}",
        *target,
    )


def supported_isas() -> list[str]:
    """The instruction sets this machine can run, best first."""
    features = _cpu_features()
    return [isa for isa, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def choose_isa() -> str:
    """The best instruction set here, or the one that TORCH_METALQ_CPU_ISA names."""
    supported = supported_isas()
    isa = word("TORCH_METALQ_CPU_ISA") or supported[0]
    if isa not in supported:
        problem = "not supported by this CPU" if isa in INSTRUCTION_SETS else "unknown"
        raise NativeBuildError(
            f"TORCH_METALQ_CPU_ISA={isa} is {problem}; choose from {', '.join(supported)}"
        )
    return isa


def _cpu_features() -> set[str]:
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return set(INSTRUCTION_SETS["neon_dotprod"])  # true of every Apple silicon Mac
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                label, _, features = line.partition(":")
                if label.strip() in ("flags", "Features"):
                    return set(features.split())
    except OSError:
        pass
    return set()


class _Codebook(ctypes.Structure):
    """`Codebook` in csrc/cpu/kernels.h."""

    _fields_ = (
        ("format", ctypes.c_char_p),
        ("values", ctypes.POINTER(ctypes.c_int8)),
        ("count", ctypes.c_int64),
    )


def cpu_library(isa: str, system: str = sys.platform) -> NativeLibrary:
    return NativeLibrary(
        name=f"metalq_cpu_{isa}",
        root=source_dir("csrc"),
        sources=tuple(f"cpu/{name}.cpp" for name in _UNITS),
        folders=("cpu", "common"),
        compile_flags=compile_flags(isa, system),
    )


def load_cpu_kernels(codebooks: Mapping[str, Tensor]) -> str:
    """Register the CPU kernels with torch, once, and return the name of their instruction set.

    `codebooks` holds the int8 table of each format that has one.
    Raises NativeBuildError if they cannot be built or loaded.
    """
    global _loaded_isa
    with _lock:
        if _loaded_isa is None:
            isa = choose_isa()
            _start(load_library(cpu_library(isa)), codebooks)
            _loaded_isa = isa
        return _loaded_isa


def _start(library: Path, codebooks: Mapping[str, Tensor]) -> None:
    tables = (_Codebook * len(codebooks))()
    for index, (format, codebook) in enumerate(codebooks.items()):
        values = codebook.flatten().tolist()
        array = (ctypes.c_int8 * len(values))(*values)
        tables[index] = _Codebook(format.encode(), array, len(values))
    # PyDLL keeps the GIL, so no Python thread starts an op while the dispatcher's tables change.
    start = ctypes.PyDLL(str(library)).metalq_start_cpu_kernels
    start.argtypes = (ctypes.POINTER(_Codebook), ctypes.c_int64)
    start.restype = ctypes.c_char_p
    if problem := start(tables, len(tables)):
        raise NativeBuildError(f"could not start the CPU kernels: {problem.decode()}")


def encoder_library(isa: str, system: str = sys.platform) -> NativeLibrary:
    return NativeLibrary(
        name=f"metalq_encoders_{isa}",
        root=source_dir("csrc"),
        sources=("encoders/encoders.cpp",),
        folders=("encoders", "cpu/simd"),
        compile_flags=compile_flags(isa, system),
    )


def load_encoders(isa: str | None = None) -> Callable[..., bool]:
    """`metalq_encode` of csrc/encoders/encoders.cpp. Raises NativeBuildError if it cannot load."""
    encode = ctypes.CDLL(str(load_library(encoder_library(isa or choose_isa())))).metalq_encode
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    encode.argtypes = (ctypes.c_char_p, pointer, size, size, pointer, pointer, size, pointer, size)
    encode.restype = ctypes.c_bool
    return encode


def mps_library() -> NativeLibrary:
    # No -std: cpp_extension passes the one that this torch's headers need.
    return NativeLibrary(
        name="metalq_mps",
        root=source_dir("csrc"),
        sources=("mps/bridge.mm", "mps/replay.cpp"),
        folders=("mps", "common"),
        compile_flags=("-O2", "-fno-objc-arc"),
        link_flags=("-framework", "Metal", "-framework", "Foundation"),
    )


def load_mps_bridge() -> None:
    """Register `torch.ops._metalq_bridge`. Raises NativeBuildError if that cannot be done."""
    load_library(mps_library())
