"""Feeds rows to the encoders of csrc/encoders/, a chunk at a time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .._base.native_build import NativeBuildError
from .._base.native_libraries import load_encoders
from .codebooks import CODEBOOK_NAMES, codebook
from .table import Format

# Enough to occupy many threads, and little enough that Ctrl-C does not wait long.
_CHUNK_VALUES = 1 << 20


@cache
def _entry_point() -> Callable[..., bool] | str:
    """The library's function, or why there is none: a failed build is too slow to repeat."""
    try:
        return load_encoders()
    except NativeBuildError as error:
        return str(error)


def _codebook_of(format: Format) -> Tensor:
    name = "iq4_nl" if format.name == "iq4_xs" else format.name
    if name in CODEBOOK_NAMES:
        return codebook(name)
    return torch.empty(0, dtype=torch.int8, device="cpu")


class NativeEncoder:
    """Raises NativeBuildError if the library cannot be built or loaded."""

    def __init__(self, format: Format) -> None:
        entry_point = _entry_point()
        if isinstance(entry_point, str):
            raise NativeBuildError(entry_point)
        self._encode = entry_point
        self._name = format.name
        self._codebook = _codebook_of(format)

    def __call__(self, out: Tensor, rows: Tensor, importance: Tensor | None) -> None:
        """Fill `out` from `rows`, on any device. `importance` comes from `relative_importance`."""
        step = min(len(rows), max(1, _CHUNK_VALUES // rows.shape[1]))
        # The library sees only these buffers, whatever kind of tensor the caller has.
        values = torch.empty(step, rows.shape[1], dtype=torch.float32, device="cpu")
        packed = torch.empty(step, out.shape[1], dtype=torch.uint8, device="cpu")
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            count = len(chunk)
            # Moved before it is cast: a cast on MPS from a loader's thread can crash.
            values[:count].copy_(chunk.cpu())
            self._encode_on_host(packed[:count], values[:count], importance)
            out[start : start + count].copy_(packed[:count])

    def _encode_on_host(self, packed: Tensor, values: Tensor, importance: Tensor | None) -> None:
        succeeded = self._encode(
            self._name.encode(),
            values.data_ptr(),
            *values.shape,
            None if importance is None else importance.data_ptr(),
            self._codebook.data_ptr(),
            self._codebook.numel(),
            packed.data_ptr(),
            packed.numel(),
        )
        if not succeeded:
            raise RuntimeError(f"the native encoders do not know {self._name} with these sizes")
