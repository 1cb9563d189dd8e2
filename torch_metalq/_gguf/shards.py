"""Finding the other files of a split GGUF, and checking that they belong together."""

import re
from pathlib import Path
from typing import NamedTuple

from gguf import Keys

from .errors import GgufError, quote
from .header import Header, read_header

SPLIT_KEYS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)

_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.DOTALL | re.IGNORECASE)


class _Place(NamedTuple):
    number: int
    shards: int
    tensors: int

    def __str__(self) -> str:
        return f"shard {self.number} of {self.shards} of a model with {self.tensors} tensors"


def shard_names(name: str) -> list[str]:
    """The names of all the files of the whole, going by the name of any one."""
    if not (shard := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, _, count, suffix = shard.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(1, int(count)) + 1)]


def _place(header: Header) -> _Place | None:
    values = [header.metadata.get(key) for key in SPLIT_KEYS]
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    if header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) in (None, 0, 1):
        return None
    match values:
        case [int(index), int(shards), int(tensors)] if 0 <= index < shards:
            return _Place(index + 1, shards, tensors)
    stated = ", ".join(f"{k} = {quote(v)}" for k, v in zip(SPLIT_KEYS, values, strict=True))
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


def read_shards(path: Path, compact: bool = False) -> list[Header]:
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
