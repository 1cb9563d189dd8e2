"""The names and values of a header as bytes: parsing them, and encoding them."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import pairwise
from typing import Any, BinaryIO, overload

import numpy as np
from gguf import GGUFReader, GGUFValueType
from numpy.typing import NDArray

from .layout import GgufError, quote

_DEEPEST_NESTING = 8
_LONGEST_NAME = 2**16 - 1
# Some tokenizers hold parts of characters. This keeps their bytes through a read and a write.
_TEXT_ERRORS = "surrogateescape"
_NUMBER_DTYPES = {int(kind): np.dtype(each) for kind, each in GGUFReader.gguf_scalar_to_np.items()}
_NUMBER_TYPES = {dtype: kind for kind, dtype in _NUMBER_DTYPES.items()}
# llama.cpp insists on these first choices: uint32 for a size, and int32 for token types.
_SCALAR_INTEGERS = ("uint32", "int32", "int64", "uint64")
_ARRAY_INTEGERS = ("int32", "int64", "uint64")
_ARRAYS = (list, tuple, bytes, bytearray, np.ndarray)

# In a file of many gigabytes, a damaged count can be absurd and still fit. The largest
# vocabularies take about 16 MB and 1.3 million items.
_MOST_BYTES = 2**27
_MOST_ITEMS = 2**23
_LONG_STRING = 2**18
_LENGTH = struct.Struct("<Q")
_LEAST_ARRAY_BYTES = 12


class CompactStrings(Sequence[str]):
    """Strings that stay in their bytes until one is asked for.

    As objects, a vocabulary takes five times as much, and Python never gives all of it back.
    """

    def __init__(self, encoded: Iterable[bytes]) -> None:
        self._data, self._bounds = bytearray(), array("I", [0])
        for item in encoded:
            self._data += item
            self._bounds.append(len(self._data))

    def _decode(self, start: int, end: int) -> str:
        return self._data[start:end].decode("utf-8", _TEXT_ERRORS)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        return (self._decode(start, end) for start, end in pairwise(self._bounds))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return self._decode(self._bounds[place], self._bounds[place + 1])

    def __repr__(self) -> str:
        return f"a list of {len(self):,} strings"

    def places_of(self, text: str) -> Iterator[int]:
        encoded, start = text.encode("utf-8", _TEXT_ERRORS), -1
        while (start := self._data.find(encoded, start + 1)) >= 0:
            place = bisect_right(self._bounds, start) - 1
            if list(self._bounds[place : place + 2]) == [start, start + len(encoded)]:
                yield place


def find_strings(strings: Sequence[str], wanted: Set[str]) -> dict[str, int]:
    """Where each of `wanted`, which are not empty, last stands. Compact strings are not built."""
    if not isinstance(strings, CompactStrings):
        return {text: place for place, text in enumerate(strings) if text in wanted}
    found = sorted((place, text) for text in wanted for place in strings.places_of(text))
    return {text: place for place, text in found}


class Cursor:
    """Reads a header's values in order, trusting none of its counts or lengths."""

    def __init__(self, file: BinaryIO, size: int, compact: bool) -> None:
        self.position = file.tell()
        self._read, self._seek = file.read, file.seek
        self._size = size
        self._end = min(size, _MOST_BYTES)
        self._items = 0
        self._compact = compact

    def _overrun(self, what: str, nbytes: int) -> GgufError:
        if self.position + nbytes > self._size:
            return GgufError(
                f"{what} at byte {self.position:,} would pass the end of the file, at "
                f"{self._size:,}; it is cut short or damaged"
            )
        return GgufError(f"{what} would make the header implausibly large; the file is damaged")

    def _take(self, nbytes: int, what: str) -> bytes:
        if self.position + nbytes > self._end:
            raise self._overrun(f"{what} of {nbytes:,} bytes", nbytes)
        data = self._read(nbytes)
        if len(data) < nbytes:
            raise GgufError("the file shrank while it was read")
        self.position += nbytes
        return data

    def uint32(self) -> int:
        return int.from_bytes(self._take(4, "a field"), "little")

    def uint64(self) -> int:
        length: int = _LENGTH.unpack(self._take(8, "a field"))[0]
        return length

    def count(self, things: str, least_bytes: int) -> int:
        """How many `things` follow, given that each takes `least_bytes` or more."""
        count = self.uint64()
        self._items += count
        if self.position + count * least_bytes > self._end or self._items > _MOST_ITEMS:
            raise self._overrun(f"{count:,} {things}", count * least_bytes)
        return count

    def _encoded_string(self) -> bytes:
        length = self.uint64()
        if length <= _LONG_STRING:
            return self._take(length, "a string")
        if self.position + length > self._end:
            raise self._overrun(f"a string of {length:,} bytes", length)
        # Real long ones are JSON. One whose length is damaged soon meets the next field's zeros.
        start = self._take(_LONG_STRING, "a string")
        if b"\0" in start:
            raise GgufError(f"a string of {length:,} bytes is not text; the file is damaged")
        return start + self._take(length - _LONG_STRING, "a string")

    def _encoded_strings(self, count: int) -> Iterator[bytes]:
        """A vocabulary has hundreds of thousands, so they are cut out of large reads."""
        unpack, head = _LENGTH.unpack_from, _LENGTH.size
        while count:
            data, start = self._read(max(0, min(_LONG_STRING, self._end - self.position))), 0
            size = len(data)
            while count and start + head <= size:
                if (end := start + head + unpack(data, start)[0]) > size:
                    break
                yield data[start + head : end]
                start, count = end, count - 1
            self.position = self._seek(self.position + start)
            if count:
                # It passes the end of that read, or it is damaged.
                yield self._encoded_string()
                count -= 1

    def _string(self) -> str:
        return self._encoded_string().decode("utf-8", _TEXT_ERRORS)

    def name(self) -> str:
        length = self.uint64()
        # Zeros are what a download leaves where it has not yet written.
        if not 0 < length <= _LONGEST_NAME:
            raise GgufError(
                f"a name of {length:,} bytes at byte {self.position:,}; the file is damaged"
            )
        return self._take(length, "a name").decode("utf-8", _TEXT_ERRORS)

    def _numbers(self, kind: int, count: int) -> list[Any]:
        dtype = _NUMBER_DTYPES[kind]
        data = self._take(count * dtype.itemsize, "a value")
        numbers: list[Any] = np.frombuffer(data, dtype).tolist()
        return numbers

    def _value_type(self) -> int:
        kind = self.uint32()
        if kind not in _NUMBER_DTYPES and kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            raise GgufError(f"unknown value type {kind}; the file is damaged")
        return kind

    def _array(self, depth: int) -> list[Any] | CompactStrings:
        if depth > _DEEPEST_NESTING:
            raise GgufError(f"arrays are nested more than {_DEEPEST_NESTING} deep")
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            encoded = self._encoded_strings(self.count("strings", _LENGTH.size))
            if self._compact:
                return CompactStrings(encoded)
            return [each.decode("utf-8", _TEXT_ERRORS) for each in encoded]
        if kind == GGUFValueType.ARRAY:
            return [self._array(depth + 1) for _ in range(self.count("arrays", _LEAST_ARRAY_BYTES))]
        return self._numbers(kind, self.count("numbers", _NUMBER_DTYPES[kind].itemsize))

    def value(self) -> Any:
        """A value with its type before it."""
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array(depth=1)
        return self._numbers(kind, 1)[0]


def _encode_string(text: str) -> bytes:
    try:
        data = text.encode("utf-8", _TEXT_ERRORS)
    except UnicodeEncodeError:
        raise GgufError(f"{quote(text)} cannot be written as UTF-8") from None
    return struct.pack("<Q", len(data)) + data


def encode_name(name: str, longest: int = _LONGEST_NAME) -> bytes:
    if not isinstance(name, str) or not 0 < len((encoded := _encode_string(name))[8:]) <= longest:
        raise GgufError(f"a name must be a string of 1 to {longest} bytes")
    return encoded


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
        return GGUFValueType.STRING, b"".join(map(_encode_string, items))
    if all(isinstance(item, _ARRAYS) for item in items):
        return GGUFValueType.ARRAY, b"".join(_encode_array(item, depth + 1) for item in items)
    return _encode_numbers(_as_numbers(items, integers))


def _encode_array(items: Any, depth: int) -> bytes:
    if depth > _DEEPEST_NESTING:
        raise GgufError(f"arrays are nested more than {_DEEPEST_NESTING} deep")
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
