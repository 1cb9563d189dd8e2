"""Opening a GGUF file, or all the shards of a split one, and reading its tensors."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf import Keys
from torch import Tensor

from .disk import byte_runs, check_unchanged, fill, has_separate_rows, opened
from .header import Header, TensorInfo, read_header
from .layout import GgufError, quote

_SPLIT_KEYS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.DOTALL | re.IGNORECASE)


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


def _place(header: Header) -> _Place | None:
    values = [header.metadata.get(key) for key in _SPLIT_KEYS]
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    if header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) in (None, 0, 1):
        return None
    match values:
        case [int(index), int(shards), int(tensors)] if 0 <= index < shards:
            return _Place(index + 1, shards, tensors)
    stated = ", ".join(f"{k} = {quote(v)}" for k, v in zip(_SPLIT_KEYS, values, strict=True))
    raise GgufError(f"{header.path}: its place among the shards makes no sense: {stated}")


def _read_shard(path: Path, expected: _Place, compact: bool) -> Header:
    if not path.exists():
        raise GgufError(f"{path}: shard {expected.number} of {expected.shards} is missing")
    header = read_header(path, compact)
    if (place := _place(header)) != expected:
        raise GgufError(f"{path}: expected {expected}, but it is {place or 'not a shard'}")
    return header


def _check_tensors(shards: list[Header], expected: int) -> None:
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


def _read_shards(path: Path, compact: bool) -> list[Header]:
    """The header of every file of the whole, in order, from the path of any one."""
    given = read_header(path, compact)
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
