"""The library of CPU kernels."""

import ctypes
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from .isa import choose_isa, compile_flags
from .library import NativeBuildError, NativeLibrary
from .loader import load_library
from .paths import source_dir

_UNITS = ("ops", "kernels", "cache_kernels", "linear", "experts", "row_kernels")

_lock = threading.Lock()
_loaded_isa: str | None = None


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
