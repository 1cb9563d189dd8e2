"""The library of block encoders."""

import ctypes
import sys
from collections.abc import Callable

from .isa import choose_isa, compile_flags
from .library import NativeLibrary
from .loader import load_library
from .paths import source_dir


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
