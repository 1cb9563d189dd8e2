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

    def read(self, expert: int, out: Bytes) -> None:
        """Each read opens the file anew, so a failure leaves nothing stale behind."""
        try:
            # Without the flag, opening a pipe waits for a writer.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                fill(out.data, descriptor, self.offset + expert * len(out))
                is_same = identify(descriptor) == self.identity
            finally:
                os.close(descriptor)
        except (OSError, GgufError) as error:
            raise self._failure(getattr(error, "strerror", None) or str(error)) from error
        if not is_same:
            raise self._failure("the file was changed or replaced after the model was loaded")

    def _failure(self, cause: str) -> OSError:
        return OSError(
            f"cannot read experts from {self.path}: {cause}. Put the file back as it was, with "
            "its modification time, or load the model again."
        )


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

    def read(self, expert: int, out: Bytes) -> None:
        count = len(self.parts)
        size = self.expert_bytes // count
        for index, part in enumerate(self.parts):
            if self.is_interleaved and count > 1:
                part.read(expert, rows := np.empty(size, np.uint8))
                out.reshape(-1, count, self.shape[2])[:, index] = rows.reshape(-1, self.shape[2])
            else:
                part.read(expert, out[index * size : (index + 1) * size])


class StoredLayer:
    def __init__(self, matrices: Mapping[str, StoredMatrix]) -> None:
        self.matrices = dict(matrices)
        self.experts = next(iter(matrices.values())).shape[0]
        self.expert_bytes = sum(matrix.expert_bytes for matrix in matrices.values())
        # Within a slot, by parameter name.
        self.starts: dict[str, int] = {}
        end = 0
        for name, matrix in matrices.items():
            self.starts[name] = aligned(end, _MATRIX_ALIGNMENT)
            end = self.starts[name] + matrix.expert_bytes
        self.slot_bytes = aligned(end, PAGE)

    def read(self, expert: int, slot: Bytes) -> None:
        for name, matrix in self.matrices.items():
            start = self.starts[name]
            matrix.read(expert, slot[start : start + matrix.expert_bytes])
