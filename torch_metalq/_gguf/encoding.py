"""Python values as the bytes of GGUF metadata."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from .errors import GgufError, quote
from .layout import DEEPEST_NESTING, NUMBER_DTYPES, TEXT_ERRORS

_NUMBER_TYPES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}
# llama.cpp insists on these first choices: uint32 for a size, and int32 for token types.
_SCALAR_INTEGERS = ("uint32", "int32", "int64", "uint64")
_ARRAY_INTEGERS = ("int32", "int64", "uint64")
_ARRAYS = (list, tuple, bytes, bytearray, np.ndarray)


def encode_string(text: str) -> bytes:
    try:
        data = text.encode("utf-8", TEXT_ERRORS)
    except UnicodeEncodeError:
        raise GgufError(f"{quote(text)} cannot be written as UTF-8") from None
    return struct.pack("<Q", len(data)) + data


def _as_numbers(items: Sequence[Any], integers: Sequence[str]) -> NDArray[Any]:
    types = set(map(type, items))
    if len(types) == 1 and isinstance(items[0], bool | np.generic):
        return np.array(items)
    if all(issubclass(kind, int) and kind is not bool for kind in types):
        least, most = min(items), max(items)
        for dtype in integers:
            if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise GgufError("an integer does not fit in 64 bits")
    if types <= {int, float}:
        try:
            with np.errstate(over="raise"):
                return np.array(items, np.float32)
        except (FloatingPointError, OverflowError):
            raise GgufError("a number is too large for float32; give a numpy.float64") from None
    names = " mixed with ".join(sorted(kind.__name__ for kind in types))
    raise GgufError(f"GGUF has no type for {names}")


def _encode_numbers(numbers: NDArray[Any]) -> tuple[int, bytes]:
    dtype = numbers.dtype.newbyteorder("=")
    if dtype not in _NUMBER_TYPES:
        raise GgufError(f"GGUF has no type for {dtype}")
    return _NUMBER_TYPES[dtype], numbers.astype(dtype).tobytes()


def _encode_items(items: Any, integers: Sequence[str], depth: int) -> tuple[int, bytes]:
    """Their common type, and their bytes."""
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OU":
        return _encode_numbers(items)
    # An empty list lands here. One of numbers can be given as a NumPy array; of strings, only so.
    if all(isinstance(item, str) for item in items):
        return GGUFValueType.STRING, b"".join(map(encode_string, items))
    if all(isinstance(item, _ARRAYS) for item in items):
        return GGUFValueType.ARRAY, b"".join(_encode_array(item, depth + 1) for item in items)
    return _encode_numbers(_as_numbers(items, integers))


def _encode_array(items: Any, depth: int) -> bytes:
    if depth > DEEPEST_NESTING:
        raise GgufError(f"arrays are nested more than {DEEPEST_NESTING} deep")
    if isinstance(items, bytes | bytearray):
        items = np.frombuffer(items, np.uint8)
    kind, data = _encode_items(items, _ARRAY_INTEGERS, depth)
    return struct.pack("<IQ", kind, len(items)) + data


def encode_value(value: Any) -> bytes:
    """A value with its type before it."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    kind, data = _encode_items([value], _SCALAR_INTEGERS, depth=0)
    return struct.pack("<I", kind) + data
