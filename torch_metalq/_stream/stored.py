"""Where a layer's experts lie in files, and how one lies in a slot."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._gguf import GgufError
from .._gguf.disk import Identity, fill, identify
from .._gguf.layout import aligned

# Apple's page.
PAGE = 16384
_MATRIX_ALIGNMENT = 256

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class StoredTensor:
    """The start of a tensor whose outermost dimension is the expert."""

    path: Path
    identity: Identity
    offset: int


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

    def read_part(self, index: int, descriptor: int, expert: int, out: Bytes) -> None:
        """`out` is the place of the whole matrix."""
        count, row_bytes = len(self.parts), self.shape[2]
        size = len(out) // count
        offset = self.parts[index].offset + expert * size
        if self.is_interleaved and count > 1:
            rows = np.empty(size, np.uint8)
            fill(rows.data, descriptor, offset)
            out.reshape(-1, count, row_bytes)[:, index] = rows.reshape(-1, row_bytes)
        else:
            fill(out.data[index * size : (index + 1) * size], descriptor, offset)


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
        self._by_file: dict[tuple[str, Identity], list[tuple[StoredMatrix, int, slice]]] = {}
        end = 0
        for name, matrix in matrices.items():
            self.starts[name] = start = aligned(end, _MATRIX_ALIGNMENT)
            end = start + matrix.expert_bytes
            for index, part in enumerate(matrix.parts):
                pieces = self._by_file.setdefault((str(part.path), part.identity), [])
                pieces.append((matrix, index, slice(start, end)))
        self.slot_bytes = aligned(end, PAGE)

    def read(self, expert: int, slot: Bytes) -> None:
        """Opens each file anew, so a failure leaves nothing stale behind."""
        for (path, identity), pieces in self._by_file.items():
            try:
                # Without the flag, opening a pipe waits for a writer.
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    for matrix, index, place in pieces:
                        matrix.read_part(index, descriptor, expert, slot[place])
                    # Afterwards, so that a change during the read shows too.
                    is_same = identify(descriptor) == identity
                finally:
                    os.close(descriptor)
            except (OSError, GgufError) as error:
                raise _failure(path, getattr(error, "strerror", None) or str(error)) from error
            if not is_same:
                raise _failure(path, "the file was changed or replaced after the model was loaded")
