"""Opening a GGUF file, or all the shards of a split one, and reading its tensors.

Headers are checked whole before any use, since a file may be cut short, damaged or not GGUF at all.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, Keys
from torch import Tensor

from .disk import Identity, byte_runs, check_unchanged, fill, has_separate_rows, identify, opened
from .layout import ALIGNMENT_KEY, MAGIC, GgufError, about, aligned, check_rank, quote, tensor_type
from .values import Cursor

_VERSIONS = (2, 3)
# These formats store their magic as a little-endian integer, so it reads backwards.
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_SIGNATURE_BYTES = 64
_COUNTS_OFFSET = 8
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 14, 25

# Before ggml gave this number to Q2_0, a fork used it for blocks twice as long.
_FORKED_TYPE, _FORKED_BLOCK_SIZE, _FORKED_BLOCK_BYTES = 42, 128, 34

_SPLIT_KEYS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.DOTALL | re.IGNORECASE)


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
class _Header:
    path: Path
    identity: Identity
    version: int
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


class GgufFile:
    """The headers of a file, or of all its shards.

    Each read opens the file anew, so threads share nothing, and there is nothing to close.
    """

    def __init__(self, path: Path, shards: Sequence[_Header]) -> None:
        self.path = path
        self.paths = [shard.path for shard in shards]
        self.version = shards[0].version
        # Without the split's keys it describes the whole, and can be written as one file.
        self.metadata: dict[str, Any] = {
            key: value for key, value in shards[0].metadata.items() if key not in _SPLIT_KEYS
        }
        self.tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
        self.identities = {shard.path: shard.identity for shard in shards}

    def _find(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise GgufError(f"{self.path}: it has no tensor {quote(name)}")
        return self.tensors[name]

    def read(self, name: str) -> Tensor:
        """Floats and integers in their dtype, and blocks as uint8 `[..., rows, row_bytes]`."""
        info = self._find(name)
        out = torch.empty(info.stored_shape, dtype=info.dtype, device="cpu")
        self.read_into(name, out)
        return out

    def read_into(self, name: str, out: Tensor) -> None:
        """Fill a CPU tensor like the one that `read` gives. Leading dimensions may be strided."""
        info = self._find(name)
        if (out.dtype, out.shape, out.device.type) != (info.dtype, info.stored_shape, "cpu"):
            raise GgufError(
                f"{info.path}: tensor {quote(name)} needs {info.dtype} {list(info.stored_shape)} "
                f"on cpu, got {out.dtype} {list(out.shape)} on {out.device}"
            )
        if not has_separate_rows(out):
            raise GgufError(
                f"{info.path}: tensor {quote(name)} needs rows that are contiguous and separate, "
                f"got strides {list(out.stride())}"
            )
        identity, offset = self.identities[info.path], info.offset
        with opened(info.path) as descriptor:
            check_unchanged(descriptor, identity)
            for run in byte_runs(out):
                fill(run, descriptor, offset)
                offset += len(run)
            check_unchanged(descriptor, identity)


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
            check_rank(dimensions)
            shape = tuple(cursor.uint64() for _ in range(dimensions))[::-1]
            ggml_type, offset = cursor.uint32(), cursor.uint64()
            kind = tensor_type(ggml_type)
            tensors[name] = TensorInfo(
                name, shape, ggml_type, kind.name, kind.format, path, offset, kind.nbytes(shape)
            )
    return list(tensors.values())


def _alignment(metadata: dict[str, Any]) -> int:
    alignment = metadata.get(ALIGNMENT_KEY, GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise GgufError(f"{ALIGNMENT_KEY} must be a positive integer, got {quote(alignment)}")
    return alignment


def _gap(nbytes: int, previous: str) -> GgufError:
    return GgufError(
        f"{nbytes:,} bytes after {previous} belong to no tensor; a type, shape or offset is wrong"
    )


def _check_block_size(tensor: TensorInfo, room: int, alignment: int) -> None:
    if tensor.ggml_type != _FORKED_TYPE or math.prod(tensor.shape[-1:]) % _FORKED_BLOCK_SIZE:
        return
    forked = math.prod(tensor.shape) // _FORKED_BLOCK_SIZE * _FORKED_BLOCK_BYTES
    if forked <= room <= aligned(forked, alignment) and room < tensor.nbytes:
        raise GgufError(
            f"tensor {quote(tensor.name)} has type {_FORKED_TYPE} in blocks of "
            f"{_FORKED_BLOCK_SIZE} values, as a fork of llama.cpp writes it, but ggml's "
            f"{tensor.type_name} has blocks of {tensor_type(_FORKED_TYPE).block_size}; use a file "
            "that was made for llama.cpp itself"
        )


def _check_spans(tensors: Sequence[TensorInfo], start: int, alignment: int, size: int) -> None:
    """A file states no tensor's length, so only a gap or an overlap betrays a wrong type."""
    previous, expected = "the header", start
    tensors = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes))
    limits = [*(tensor.offset for tensor in tensors), size][1:]
    for tensor, limit in zip(tensors, limits, strict=True):
        _check_block_size(tensor, limit - tensor.offset, alignment)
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


def _read_header(path: Path, compact: bool) -> _Header:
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
    return _Header(path, identity, version, metadata, tensors)


def shard_names(name: str) -> list[str]:
    """The names of all the files of the whole, going by the name of any one."""
    if not (shard := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, _, count, suffix = shard.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(1, int(count)) + 1)]


class _Place(NamedTuple):
    number: int
    shards: int
    tensors: int

    def __str__(self) -> str:
        return f"shard {self.number} of {self.shards} of a model with {self.tensors} tensors"


def _place(header: _Header) -> _Place | None:
    values = [header.metadata.get(key) for key in _SPLIT_KEYS]
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    if header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) in (None, 0, 1):
        return None
    match values:
        case [int(index), int(shards), int(tensors)] if 0 <= index < shards:
            return _Place(index + 1, shards, tensors)
    stated = ", ".join(f"{k} = {quote(v)}" for k, v in zip(_SPLIT_KEYS, values, strict=True))
    raise GgufError(f"{header.path}: its place among the shards makes no sense: {stated}")


def _read_shard(path: Path, expected: _Place, compact: bool) -> _Header:
    if not path.exists():
        raise GgufError(f"{path}: shard {expected.number} of {expected.shards} is missing")
    header = _read_header(path, compact)
    if (place := _place(header)) != expected:
        raise GgufError(f"{path}: expected {expected}, but it is {place or 'not a shard'}")
    return header


def _check_tensors(shards: list[_Header], expected: int) -> None:
    homes: dict[str, Path] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if (home := homes.setdefault(tensor.name, shard.path)) != shard.path:
                raise GgufError(
                    f"{shard.path}: the tensor {quote(tensor.name)} is also in {home.name}; "
                    "are the shards from different splits?"
                )
    if len(homes) != expected:
        counts = ", ".join(f"{len(shard.tensors)} in {shard.path.name}" for shard in shards)
        raise GgufError(
            f"{shards[0].path}: the shards should hold {expected} tensors, but hold "
            f"{len(homes)} ({counts}); are they from different splits?"
        )


def _read_shards(path: Path, compact: bool) -> list[_Header]:
    """The header of every file of the whole, in order, from the path of any one."""
    given = _read_header(path, compact)
    place = _place(given)
    if place is None:
        return [given]
    name = _SHARD_NAME.fullmatch(path.name)
    if not name or (int(name[2]), int(name[3])) != (place.number, place.shards):
        raise GgufError(
            f"{path}: it is shard {place.number} of {place.shards}, so to find the others its "
            f"name must end in -{place.number:05}-of-{place.shards:05}.gguf"
        )
    shards = []
    for number, sibling in enumerate(map(path.with_name, shard_names(path.name)), start=1):
        expected = place._replace(number=number)
        shards.append(given if expected == place else _read_shard(sibling, expected, compact))
    _check_tensors(shards, place.tensors)
    return shards


def open_gguf(path: str | os.PathLike[str], compact: bool = False) -> GgufFile:
    """Read and check the headers. The path of any shard opens the whole of a split file.

    With `compact`, arrays of strings are `CompactStrings`, for a caller that needs few of them.
    """
    # Not resolved: in the Hub's cache the shards' links lie together, but their blobs are nameless.
    path = Path(path).expanduser().absolute()
    return GgufFile(path, _read_shards(path, compact))
