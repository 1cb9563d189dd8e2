"""Opening a GGUF file, and reading its tensors."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .disk import check_unchanged, fill, opened
from .errors import GgufError, quote
from .header import Header, TensorInfo
from .memory import byte_runs, has_separate_rows
from .shards import SPLIT_KEYS, read_shards


class GgufFile:
    """The headers of a file, or of all its shards.

    Each read opens the file anew, so threads share nothing, and there is nothing to close.
    """

    def __init__(self, path: Path, shards: Sequence[Header]) -> None:
        self.path = path
        self.paths = [shard.path for shard in shards]
        self.version = shards[0].version
        # Without the split's keys it describes the whole, and can be written as one file.
        self.metadata: dict[str, Any] = {
            key: value for key, value in shards[0].metadata.items() if key not in SPLIT_KEYS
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


def open_gguf(path: str | os.PathLike[str], compact: bool = False) -> GgufFile:
    """Read and check the headers. The path of any shard opens the whole of a split file.

    With `compact`, arrays of strings are `CompactStrings`, for a caller that needs few of them.
    """
    # Not resolved: in the Hub's cache the shards' links lie together, but their blobs are nameless.
    path = Path(path).expanduser().absolute()
    return GgufFile(path, read_shards(path, compact))
