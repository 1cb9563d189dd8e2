"""Where a layer's experts lie in files, and how one lies in a slot."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._gguf import GgufError
from .._gguf.disk import Identity, fill, identify
from .._gguf.layout import aligned

# Apple's page.
PAGE = 16384
_MATRIX_ALIGNMENT = 256

# Only Linux can be asked to read from its file cache alone.
_NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)
# From a file system or a sandbox that does not know that flag.
_CANNOT_TELL = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)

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


class _Piece(NamedTuple):
    """What one read brings of an expert."""

    # The first expert's.
    offset: int
    size: int
    place: slice
    # If other parts' rows share that place: the shape of one row of each, and which is this part's.
    turn: tuple[tuple[int, int], int] | None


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
            size = self.expert_bytes // count
            if self.is_interleaved and count > 1:
                turn = (count, self.shape[2]), index
                yield part, _Piece(part.offset, size, slice(start, start + count * size), turn)
            else:
                place = slice(start + index * size, start + (index + 1) * size)
                yield part, _Piece(part.offset, size, place, None)


def _read_pieces(
    pieces: Sequence[_Piece], descriptor: int, expert: int, slot: memoryview, fill: _Fill
) -> None:
    for offset, size, place, turn in pieces:
        if turn is None:
            fill(slot[place], descriptor, offset + expert * size)
        else:
            (shape, index), rows = turn, np.empty(size, np.uint8)
            fill(rows.data, descriptor, offset + expert * size)
            np.asarray(slot[place]).reshape(-1, *shape)[:, index] = rows.reshape(-1, shape[1])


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
