"""Where experts lie in safetensors and GGUF files, and how one is read into a slot."""

import errno
import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._gguf import GgufError, GgufFile
from .._gguf.disk import Identity, fill, identify
from .._gguf.layout import aligned

# Apple's page.
PAGE = 16384
_MATRIX_ALIGNMENT = 256

# Only Linux can be asked to read from its file cache alone.
_NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)
# From a file system or a sandbox that does not know that flag.
_CANNOT_TELL = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)

_HEADER_LENGTH = struct.Struct("<Q")

# Into a buffer, from a descriptor, at an offset.
_Fill = Callable[[memoryview, int, int], None]


class _NotCached(Exception):
    pass


def _fill_from_cache(buffer: memoryview, descriptor: int, offset: int) -> None:
    try:
        count = os.preadv(descriptor, [buffer], offset, _NO_WAIT)
    except OSError as error:
        if error.errno != errno.EAGAIN and error.errno not in _CANNOT_TELL:
            raise
        count = 0
    if count < len(buffer):
        raise _NotCached


@dataclass(frozen=True)
class StoredTensor:
    """The start of a tensor whose outermost dimension is the expert."""

    path: Path
    identity: Identity
    offset: int
    # For each expert in turn, the bytes that end its rows in a slot but not in the file.
    tails: bytes = b""


class _Piece(NamedTuple):
    """What one read brings of an expert."""

    # The first expert's.
    offset: int
    size: int
    place: slice
    # Unless it fills that place: the shape of one row of each part there, and which is this one's.
    turn: tuple[tuple[int, int], int] | None
    # uint8 [experts, bytes]
    tails: np.ndarray | None


@dataclass(frozen=True)
class StoredMatrix:
    """A packed parameter. A GGUF file may have gate and up in a tensor each."""

    shape: tuple[int, ...]
    parts: tuple[StoredTensor, ...]
    # Whether the parts' rows alternate, or follow one another.
    is_interleaved: bool = False

    @property
    def expert_bytes(self) -> int:
        return self.shape[1] * self.shape[2]

    def pieces(self, start: int) -> Iterator[tuple[StoredTensor, _Piece]]:
        """For a matrix that lies at `start` in its slot."""
        count = len(self.parts)
        for index, part in enumerate(self.parts):
            size, turn, tails = self.expert_bytes // count, None, None
            place = slice(start + index * size, start + (index + 1) * size)
            if part.tails:
                tails = np.frombuffer(part.tails, np.uint8).reshape(self.shape[0], -1)
                size -= self.shape[1] // count * tails.shape[1]
                turn = (1, self.shape[2]), 0
            if self.is_interleaved and count > 1:
                place = slice(start, start + self.expert_bytes)
                turn = (count, self.shape[2]), index
            yield part, _Piece(part.offset, size, place, turn, tails)


def _read_pieces(
    pieces: Sequence[_Piece], descriptor: int, expert: int, slot: memoryview, fill: _Fill
) -> None:
    for offset, size, place, turn, tails in pieces:
        if turn is None:
            fill(slot[place], descriptor, offset + expert * size)
        else:
            (shape, index), rows = turn, np.empty(size, np.uint8)
            fill(rows.data, descriptor, offset + expert * size)
            own = np.asarray(slot[place]).reshape(-1, *shape)[:, index]
            row_bytes = size // len(own)
            own[:, :row_bytes] = rows.reshape(-1, row_bytes)
            if tails is not None:
                own[:, row_bytes:] = tails[expert]


def _failure(path: str, cause: str) -> OSError:
    return OSError(
        f"cannot read experts from {path}: {cause}. Put the file back as it was, with its "
        "modification time, or load the model again."
    )


class StoredLayer:
    def __init__(self, matrices: Mapping[str, StoredMatrix]) -> None:
        self.matrices = dict(matrices)
        self.experts = next(iter(matrices.values())).shape[0]
        self.expert_bytes = sum(matrix.expert_bytes for matrix in matrices.values())
        # Within a slot, by parameter name.
        self.starts: dict[str, int] = {}
        self._by_file: dict[tuple[str, Identity], list[_Piece]] = {}
        end = 0
        for name, matrix in matrices.items():
            self.starts[name] = start = aligned(end, _MATRIX_ALIGNMENT)
            end = start + matrix.expert_bytes
            for part, piece in matrix.pieces(start):
                self._by_file.setdefault((str(part.path), part.identity), []).append(piece)
        self.slot_bytes = aligned(end, PAGE)

    def read(self, expert: int, slot: memoryview) -> None:
        self._read([expert], [slot], fill)

    def read_if_cached(self, experts: Sequence[int], slots: Sequence[memoryview]) -> bool:
        """Never waits for the disk. If it gives up, the slots may hold anything."""
        if not _NO_WAIT:
            return False
        try:
            self._read(experts, slots, _fill_from_cache)
        except _NotCached:
            return False
        return True

    def _read(self, experts: Sequence[int], slots: Sequence[memoryview], fill: _Fill) -> None:
        """Opens each file anew, so a failure leaves nothing stale behind."""
        for (path, identity), pieces in self._by_file.items():
            try:
                # Without the flag, opening a pipe waits for a writer.
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    for expert, slot in zip(experts, slots, strict=True):
                        _read_pieces(pieces, descriptor, expert, slot, fill)
                    # Afterwards, so that a change during the read shows too.
                    is_same = identify(descriptor) == identity
                finally:
                    os.close(descriptor)
            except (OSError, GgufError) as error:
                raise _failure(path, getattr(error, "strerror", None) or str(error)) from error
            if not is_same:
                raise _failure(path, "the file was changed or replaced after the model was loaded")


# From a packed parameter's key and shape.
Locate = Callable[[str, tuple[int, ...]], StoredMatrix]


def _tensors_in(file: str) -> Iterator[tuple[str, StoredTensor]]:
    """safetensors has checked the header already, but does not tell where a tensor is."""
    if not file.endswith(".safetensors"):
        raise ValueError(f"experts can be streamed from safetensors files, but not from {file}")
    path = Path(file).absolute()
    with path.open("rb") as stream:
        identity = identify(stream.fileno())
        (length,) = _HEADER_LENGTH.unpack(stream.read(_HEADER_LENGTH.size))
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    for key, entry in header.items():
        yield (
            key,
            StoredTensor(path, identity, _HEADER_LENGTH.size + length + entry["data_offsets"][0]),
        )


def locate_in_safetensors(files: Sequence[str], key_in_model: Callable[[str], str]) -> Locate:
    stored = {key_in_model(key): place for file in files for key, place in _tensors_in(file)}
    return lambda key, shape: StoredMatrix(shape, (stored[key],))


def locate_in_gguf(
    file: GgufFile, experts: Mapping[str, tuple[Sequence[str], bool]], tails: Mapping[str, bytes]
) -> Locate:
    """`experts` has each parameter's tensors by name, and whether their rows alternate.

    `tails` is by the name of each tensor that has any.
    """
    found = {}
    for key, (names, is_interleaved) in experts.items():
        tensors = [file.tensors[name] for name in names]
        # A slot is filled with the file's own bytes.
        if tensors[0].format is None or len({tensor.format for tensor in tensors}) > 1:
            named = " and ".join(f"{tensor.name} ({tensor.type_name})" for tensor in tensors)
            raise GgufError(
                f"{named} would have to be converted, so the experts cannot be streamed. Use a "
                "file in another format, or convert this one once with `torch-metalq quantize`."
            )
        parts = tuple(
            StoredTensor(t.path, file.identities[t.path], t.offset, tails.get(t.name, b""))
            for t in tensors
        )
        found[key] = parts, is_interleaved
    return lambda key, shape: StoredMatrix(shape, *found[key])
