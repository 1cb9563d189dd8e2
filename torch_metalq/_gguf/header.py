"""One file's header: its metadata, and where each tensor lies."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import torch

from .cursor import Cursor
from .disk import Identity, check_unchanged, identify, opened
from .errors import GgufError, about, quote
from .layout import ALIGNMENT_KEY, MOST_DIMENSIONS, aligned, tensor_type
from .signature import SIGNATURE_BYTES, gguf_version

_COUNTS_OFFSET = 8
_LEAST_KEY_BYTES = 14
_LEAST_TENSOR_BYTES = 25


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


def _describe(tensor: TensorInfo) -> str:
    return f"tensor {quote(tensor.name)} ({tensor.type_name} {list(tensor.shape)})"


def _check_spans(tensors: Iterable[TensorInfo], start: int, alignment: int, size: int) -> None:
    """A file states no tensor's length, so only a gap or an overlap betrays a wrong type."""
    previous, expected = "the header", start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        end = tensor.offset + tensor.nbytes
        if end > size:
            raise GgufError(
                f"{_describe(tensor)} ends at byte {end:,}, past the end of the file, at "
                f"{size:,}; it is cut short or damaged"
            )
        if tensor.offset < expected:
            raise GgufError(f"{_describe(tensor)} overlaps {previous}; the file is damaged")
        if tensor.offset > expected:
            raise _gap(tensor.offset - expected, previous)
        previous, expected = _describe(tensor), aligned(end, alignment)
    if size > expected:
        raise _gap(size - expected, previous)


def _gap(nbytes: int, previous: str) -> GgufError:
    return GgufError(
        f"{nbytes:,} bytes after {previous} belong to no tensor; a type, shape or offset is wrong"
    )


def read_header(path: Path, compact: bool = False) -> Header:
    with opened(path) as descriptor:
        identity = identify(descriptor)
        with open(descriptor, "rb", closefd=False) as file:
            version = gguf_version(file.read(SIGNATURE_BYTES))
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
