"""Parsing one file's header: its metadata, and where each tensor lies.

No count, length or offset is trusted, since the file may be cut short, damaged or not GGUF at all.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGUFValueType

from .disk import Identity, check_unchanged, identify, opened
from .layout import (
    ALIGNMENT_KEY,
    DEEPEST_NESTING,
    LONGEST_NAME,
    MAGIC,
    MOST_DIMENSIONS,
    NUMBER_DTYPES,
    TEXT_ERRORS,
    GgufError,
    about,
    aligned,
    quote,
    tensor_type,
)
from .metadata import CompactStrings

_VERSIONS = (2, 3)
# These formats store their magic as a little-endian integer, so it reads backwards.
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_SIGNATURE_BYTES = 64
_COUNTS_OFFSET = 8

# In a file of many gigabytes, a damaged count can be absurd and still fit. The largest
# vocabularies take about 16 MB and 1.3 million items.
_MOST_BYTES = 2**27
_MOST_ITEMS = 2**23
_LONG_STRING = 2**18

_LENGTH = struct.Struct("<Q")
_LEAST_ARRAY_BYTES, _LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 12, 14, 25


@dataclass(frozen=True)
class TensorInfo:
    name: str
    # In values, outermost first: the reverse of ggml's order.
    shape: tuple[int, ...]
    ggml_type: int
    type_name: str
    format: str | None
    path: Path
    # From the start of the file.
    offset: int
    nbytes: int

    @property
    def dtype(self) -> torch.dtype:
        """Of the tensor that `GgufFile.read` gives."""
        return tensor_type(self.ggml_type).dtype

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of the tensor that `GgufFile.read` gives."""
        return tensor_type(self.ggml_type).stored_shape(self.shape)


@dataclass(frozen=True)
class Header:
    path: Path
    identity: Identity
    version: int
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def _what_else(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "a git-lfs pointer, not the file itself; fetch that with `git lfs pull`"
    if start.startswith(_OLD_MAGICS):
        return "an old GGML file, from before GGUF; convert the model again"
    if start[5:9] == b"\0\0\0{":
        return "a safetensors file, not GGUF"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html")):
        return "an HTML page, not GGUF; was the link to a page about the file?"
    if start.startswith(b"PK\3\4"):
        return "a zip archive or a PyTorch checkpoint, not GGUF"
    return f"not a GGUF file: it starts with {start[:8]!r}"


def _version(start: bytes) -> int:
    if not start or not MAGIC.startswith(start[:4]):
        raise GgufError(_what_else(start))
    if len(start) < 8:
        raise GgufError(f"the file is cut short, at {len(start)} bytes")
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise GgufError("a big-endian GGUF file; only little-endian ones can be read")
    if version not in _VERSIONS:
        raise GgufError(f"GGUF version {version}; only versions 2 and 3 can be read")
    return version


class Cursor:
    """Reads a header's values in order, within the file and within plausible limits."""

    def __init__(self, file: BinaryIO, size: int, compact: bool) -> None:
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
        if length <= _LONG_STRING:
            return self._take(length, "a string")
        if self.position + length > self._end:
            raise self._overrun(f"a string of {length:,} bytes", length)
        # Real long ones are JSON. One whose length is damaged soon meets the next field's zeros.
        start = self._take(_LONG_STRING, "a string")
        if b"\0" in start:
            raise GgufError(f"a string of {length:,} bytes is not text; the file is damaged")
        return start + self._take(length - _LONG_STRING, "a string")

    def _string(self) -> str:
        return self._encoded_string().decode("utf-8", TEXT_ERRORS)

    def _strings(self, count: int) -> list[str] | CompactStrings:
        if self._compact:
            return CompactStrings(self._encoded_string() for _ in range(count))
        return [self._string() for _ in range(count)]

    def name(self) -> str:
        length = self.uint64()
        # Zeros are what a download leaves where it has not yet written.
        if not 0 < length <= LONGEST_NAME:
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
            return [self._array(depth + 1) for _ in range(self.count("arrays", _LEAST_ARRAY_BYTES))]
        return self._numbers(kind, self.count("numbers", NUMBER_DTYPES[kind].itemsize))

    def value(self) -> Any:
        """A value with its type before it."""
        kind = self._value_type()
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array(depth=1)
        return self._numbers(kind, 1)[0]


def _read_metadata(cursor: Cursor, count: int) -> dict[str, Any]:
    metadata = {}
    for _ in range(count):
        key = cursor.name()
        if key in metadata:
            raise GgufError(f"the key {quote(key)} appears twice")
        with about(f"key {quote(key)}"):
            metadata[key] = cursor.value()
    return metadata


def _read_tensors(cursor: Cursor, count: int, path: Path) -> list[TensorInfo]:
    """With offsets as the file gives them, from the start of the data."""
    tensors = {}
    for _ in range(count):
        name = cursor.name()
        if name in tensors:
            raise GgufError(f"the tensor {quote(name)} appears twice")
        with about(f"tensor {quote(name)}"):
            dimensions = cursor.uint32()
            if dimensions > MOST_DIMENSIONS:
                raise GgufError(f"{dimensions} dimensions, where GGUF allows {MOST_DIMENSIONS}")
            shape = tuple(cursor.uint64() for _ in range(dimensions))[::-1]
            ggml_type, offset = cursor.uint32(), cursor.uint64()
            kind = tensor_type(ggml_type)
            tensors[name] = TensorInfo(
                name, shape, ggml_type, kind.name, kind.format, path, offset, kind.nbytes(shape)
            )
    return list(tensors.values())


def _alignment(metadata: dict[str, Any]) -> int:
    alignment = metadata.get(ALIGNMENT_KEY, gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise GgufError(f"{ALIGNMENT_KEY} must be a positive integer, got {quote(alignment)}")
    return alignment


def _gap(nbytes: int, previous: str) -> GgufError:
    return GgufError(
        f"{nbytes:,} bytes after {previous} belong to no tensor; a type, shape or offset is wrong"
    )


def _check_spans(tensors: Iterable[TensorInfo], start: int, alignment: int, size: int) -> None:
    """A file states no tensor's length, so only a gap or an overlap betrays a wrong type."""
    previous, expected = "the header", start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        described = f"tensor {quote(tensor.name)} ({tensor.type_name} {list(tensor.shape)})"
        end = tensor.offset + tensor.nbytes
        if end > size:
            raise GgufError(
                f"{described} ends at byte {end:,}, past the end of the file, at "
                f"{size:,}; it is cut short or damaged"
            )
        if tensor.offset < expected:
            raise GgufError(f"{described} overlaps {previous}; the file is damaged")
        if tensor.offset > expected:
            raise _gap(tensor.offset - expected, previous)
        previous, expected = described, aligned(end, alignment)
    if size > expected:
        raise _gap(size - expected, previous)


def read_header(path: Path, compact: bool) -> Header:
    with opened(path) as descriptor:
        identity = identify(descriptor)
        with open(descriptor, "rb", closefd=False) as file:
            version = _version(file.read(_SIGNATURE_BYTES))
            file.seek(_COUNTS_OFFSET)
            cursor = Cursor(file, identity.size, compact)
            tensor_count = cursor.count("tensors", _LEAST_TENSOR_BYTES)
            metadata = _read_metadata(cursor, cursor.count("keys", _LEAST_KEY_BYTES))
            tensors = _read_tensors(cursor, tensor_count, path)
        check_unchanged(descriptor, identity)
        alignment = _alignment(metadata)
        start = aligned(cursor.position, alignment)
        tensors = [replace(tensor, offset=start + tensor.offset) for tensor in tensors]
        _check_spans(tensors, start, alignment, identity.size)
    return Header(path, identity, version, metadata, tensors)
