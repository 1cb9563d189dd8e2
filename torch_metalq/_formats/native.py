"""The two libraries that are compiled for the table's formats: the CPU kernels, and the encoders.

Their C++ has no list of formats or of operators. Those are written here, at build time.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from .._base.native_build import NativeBuildError, NativeLibrary, load_library
from .._base.native_libraries import choose_isa, compile_flags
from .._base.settings import source_dir
from .table import CODEBOOK_NAMES, FORMATS, Format

_lock = threading.Lock()
_loaded_isa: str | None = None


def _headers_in(folder: str) -> list[str]:
    # Not the hidden files that editors and macOS leave.
    return sorted(f"{folder}/{path.name}" for path in (source_dir("csrc") / folder).glob("[!.]*.h"))


def _includes(headers: Iterable[str]) -> str:
    return "".join(f'#include "{header}"\n' for header in headers)


def _struct_list(macro: str, formats: Iterable[Format]) -> str:
    return f"#define {macro} {', '.join(format.name.upper() for format in formats)}\n"


def _blocks() -> str:
    """For each format, the struct from which its decoder and its encoder take their sizes."""
    structs = "".join(
        f"struct {name.upper()}_Block {{\n"
        f'  static constexpr std::string_view kName = "{name}";\n'
        f"  static constexpr int kBlockValues = {row.block_size};\n"
        f"  static constexpr int kBlockBytes = {row.block_bytes};\n"
        f"  static constexpr int kTailBytes = {row._tail_bytes};\n"
        f"  static constexpr bool kOwnsCodebook = {str(name in CODEBOOK_NAMES).lower()};\n"
        "};\n"
        for name, row in FORMATS.items()
    )
    return f"#pragma once\n#include <string_view>\nnamespace metalq {{\n{structs}}}\n"


def cpu_library(isa: str, system: str = sys.platform) -> NativeLibrary:
    """csrc/cpu/kernels.h says how each file in ops/ is compiled."""
    ops = {Path(header).stem: header for header in _headers_in("cpu/ops")}
    units = {
        f"{name}_kernels.cpp": f"#define METALQ_{name.upper()}_KERNELS\n{_includes([header])}"
        for name, header in ops.items()
    }
    decoders = _includes(f"cpu/formats/{name}.h" for name in FORMATS)
    return NativeLibrary(
        name=f"metalq_cpu_{isa}",
        root=source_dir("csrc"),
        sources=("cpu/ops.cpp", "cpu/formats.cpp"),
        folders=("cpu", "common"),
        compile_flags=compile_flags(isa, system),
        generated=(
            ("blocks.h", _blocks()),
            ("decoders.h", decoders + _struct_list("METALQ_DECODERS", FORMATS.values())),
            ("ops.h", _includes(ops.values())),
            *units.items(),
        ),
    )


def encoder_library(isa: str, system: str = sys.platform) -> NativeLibrary:
    encoded = (row for row in FORMATS.values() if row._largest is not None and row._dtype is None)
    encoders = _includes(_headers_in("encoders/formats")) + _struct_list("METALQ_ENCODERS", encoded)
    return NativeLibrary(
        name=f"metalq_encoders_{isa}",
        root=source_dir("csrc"),
        sources=("encoders/encoders.cpp",),
        folders=("encoders", "cpu/simd"),
        compile_flags=compile_flags(isa, system),
        generated=(("blocks.h", _blocks()), ("encoders.h", encoders)),
    )


class _Codebook(ctypes.Structure):
    """`Codebook` in csrc/cpu/kernels.h."""

    _fields_ = (
        ("format", ctypes.c_char_p),
        ("values", ctypes.POINTER(ctypes.c_int8)),
        ("count", ctypes.c_int64),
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


def load_encoders(isa: str | None = None) -> Callable[..., bool]:
    """`metalq_encode` of csrc/encoders/encoders.cpp. Raises NativeBuildError if it cannot load."""
    encode = ctypes.CDLL(str(load_library(encoder_library(isa or choose_isa())))).metalq_encode
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    matrix, sized = (pointer, size, size, pointer), (pointer, size)
    encode.argtypes = (ctypes.c_char_p, *matrix, *sized, *sized, pointer, pointer, pointer)
    encode.restype = ctypes.c_bool
    return encode
