"""The fake's shared library, as ctypes sees it. The GIL is released during every call."""

import ctypes
from ctypes import c_char_p, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache

from .build import fake_library

# Each function's result, then its parameters.
_SIGNATURES = {
    "fake_mps_set_compiler": (None, c_void_p),
    "fake_mps_load_kernel": (c_void_p, c_char_p, c_char_p, c_uint64),
    "fake_mps_finish_compilation": (None, c_void_p, c_void_p, c_size_t, c_char_p),
    "fake_mps_new_pipeline": (c_void_p, c_void_p),
    "fake_mps_call_shader": (None, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p),
    "fake_mps_count_compile": (None,),
    "fake_mps_abort": (None, c_int64, c_int64, c_int64, c_char_p),
    "fake_mps_contents": (c_void_p, c_void_p),
    "fake_mps_make_mistake": (None, c_char_p, c_char_p, c_char_p),
}


@cache
def native() -> ctypes.CDLL:
    """Loading it registers the device with torch."""
    library = ctypes.CDLL(str(fake_library()))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
