"""Reading a header's values in order, trusting none of its counts or lengths."""

import struct
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType

from .errors import GgufError
from .layout import DEEPEST_NESTING, NUMBER_DTYPES, TEXT_ERRORS
from .strings import CompactStrings

# In a file of many gigabytes, a damaged count can be absurd and still fit. Gemma's vocabulary
# takes about 16 MB and 1.3 million items.
_MOST_BYTES = 2**27
_MOST_ITEMS = 2**23
_LONGEST_NAME = 2**16 - 1
_LONG_STRING = 2**18

_LENGTH = struct.Struct("<Q")
_EMPTY_ARRAY_BYTES = 12


class Cursor:
    def __init__(self, file: BinaryIO, size: int, compact: bool = False) -> None:
        self.position = file.tell()
        self._read = file.read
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
        return self._take(length, "a string") if length <= _LONG_STRING else self._long_text(length)

    def _string(self) -> str:
        return self._encoded_string().decode("utf-8", TEXT_ERRORS)

    def _strings(self, count: int) -> list[str] | CompactStrings:
        if self._compact:
            return CompactStrings(self._encoded_string() for _ in range(count))
        return [self._string() for _ in range(count)]

    def _long_text(self, length: int) -> bytes:
        """Real ones are JSON. One whose length is damaged soon meets the next field's zeros."""
        if self.position + length > self._end:
            raise self._overrun(f"a string of {length:,} bytes", length)
        start = self._take(_LONG_STRING, "a string")
        if b"\0" in start:
            raise GgufError(f"a string of {length:,} bytes is not text; the file is damaged")
        return start + self._take(length - _LONG_STRING, "a string")

    def name(self) -> str:
        length = self.uint64()
        # Zeros are what a download leaves where it has not yet written.
        if not 0 < length <= _LONGEST_NAME:
            raise GgufError(
                f"a name of {length:,} bytes at byte {self.position:,}; the file is damaged"
            )
        return self._take(length, "a name").decode("utf-8", TEXT_ERRORS)

    def _numbers(self, kind: int, count: int) -> list[Any]:
        dtype = NUMBER_DTYPES[kind]
        numbers: list[Any] = np.frombuffer(
            self._take(count * dtype.itemsize, "a value"), dtype
        ).tolist()
        return numbers

    def _value_type(self) -> int:
        kind = self.uint32()
        if kind not in NUMBER_DTYPES and kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            raise GgufError(f"unknown value type {kind}; the file is damaged")
        return kind

    def _array(self, depth: int) -> list[Any] | CompactStrings:
        if depth > DEEPEST_NESTING:
            raise GgufError(f"arrays are nested more than {DEEPEST_NESTING} deep")
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            return self._strings(self.count("strings", _LENGTH.size))
        if kind == GGUFValueType.ARRAY:
            return [self._array(depth + 1) for _ in range(self.count("arrays", _EMPTY_ARRAY_BYTES))]
        return self._numbers(kind, self.count("numbers", NUMBER_DTYPES[kind].itemsize))

    def value(self) -> Any:
        """A value with its type before it."""
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array(depth=1)
        return self._numbers(kind, 1)[0]
