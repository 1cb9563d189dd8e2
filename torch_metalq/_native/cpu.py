"""The library of CPU kernels."""

import sys
import threading

from .isa import choose_isa, compile_flags
from .library import NativeLibrary
from .loader import load_library
from .paths import source_dir

_lock = threading.Lock()
_loaded_isa: str | None = None


def cpu_library(isa: str, system: str = sys.platform) -> NativeLibrary:
    return NativeLibrary(
        name=f"metalq_cpu_{isa}",
        root=source_dir("csrc"),
        sources=("cpu/ops.cpp", "cpu/kernels.cpp", "cpu/experts.cpp"),
        folders=("cpu", "common"),
        compile_flags=compile_flags(isa, system),
    )


def load_cpu_kernels() -> str:
    """Register the CPU kernels with torch, once, and return the name of their instruction set.

    Raises NativeBuildError if they cannot be built or loaded.
    """
    global _loaded_isa
    with _lock:
        if _loaded_isa is None:
            isa = choose_isa()
            load_library(cpu_library(isa))
            _loaded_isa = isa
        return _loaded_isa
