"""Opens safetensors files, and tells whether they are those that a config.json was saved with.

Several formats have rows of one length, so a shape does not tell which a tensor is in. Each file
therefore records the formats too. For a file with no record, which an earlier release or another
tool wrote, config.json has a digest of a sample of the packed bytes.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

# In config.json's quantization_config, and in the record.
SAMPLE_DIGEST = "sample_digest"
_RECORD = "metalq"
_RECORD_FIRST = re.compile(rb'\{"__metadata__":\{("metalq":".*?"),("format":"pt")\}')
_LENGTH_BYTES = 8
_CAUSE = (
    "A save over an older one leaves this if it fails, or has other shards or another variant. "
    "Save the model again, into an empty folder."
)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Any failure while it is open names the file."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    # First, because safetensors calls a file that it may not read missing.
    with path.open("rb") as start:
        is_pointer = start.read(32).startswith(b"version https://git-lfs")
    try:
        # With "pt", torch would map the whole file as writable memory.
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        cause = "it is a git-lfs pointer; run `git lfs pull`" if is_pointer else error
        raise ValueError(f"{path} cannot be read as safetensors: {cause}") from error


def check_readable(paths: Iterable[Path]) -> None:
    for path in paths:
        with opened(path):
            pass


def _sampled_row(shape: Sequence[int]) -> tuple[int, ...]:
    """Of the first expert. The rows at a table's ends are often zero."""
    return (*(0 for _ in shape[:-2]), shape[-2] // 2)


def _digest(rows: Iterable[bytes]) -> str:
    """The same however the tensors are named, tied or sharded."""
    return hashlib.sha256(b"".join(sorted(set(rows)))).hexdigest()[:16]


def sample_digest(packed: Iterable[Tensor]) -> str:
    # Where processes share the experts, the one that writes has the first.
    local = (getattr(tensor, "to_local", tensor.detach)() for tensor in packed)
    return _digest(t[_sampled_row(t.shape)].cpu().numpy().tobytes() for t in local if t.numel())


def _stored_samples(path: Path, is_packed: Callable[[str], bool]) -> Iterator[bytes]:
    with opened(path) as file:
        for tensor in map(file.get_slice, filter(is_packed, file.offset_keys())):
            shape = tensor.get_shape()
            if tensor.get_dtype() == "U8" and len(shape) > 1 and all(shape):
                yield tensor[_sampled_row(shape)].tobytes()


def as_metadata(formats: Mapping[str, str], digest: str) -> dict[str, str]:
    return {_RECORD: json.dumps({"formats": formats, SAMPLE_DIGEST: digest})}


def sort_metadata(path: Path) -> None:
    """safetensors writes it in a random order, which would change the file's checksum."""
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
        if found := _RECORD_FIRST.match(header):
            file.seek(_LENGTH_BYTES + found.start(1))
            file.write(found[2] + b"," + found[1])


def _read_record(path: Path) -> tuple[dict[str, str], str] | None:
    with opened(path) as file:
        text = (file.metadata() or {}).get(_RECORD)
    if text is None:
        return None
    try:
        record = json.loads(text)
        return dict(record["formats"].items()), str(record[SAMPLE_DIGEST])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its record of formats cannot be read") from error


def check_saved_together(
    paths: Sequence[Path],
    formats: Mapping[str, str],
    digest: str | None,
    rename: Callable[[str], str] = str,
) -> None:
    """`formats` and `digest` are config.json's. Keys are compared as `rename` gives them."""
    stated = {rename(key): name for key, name in formats.items()}
    records = {path: record for path in paths if (record := _read_record(path))}
    first = next(iter(records), None)
    for path, record in records.items():
        if first and record != records[first]:
            raise ValueError(f"{path} and {first.name} are from different saves. {_CAUSE}")
    for key, name in records[first][0].items() if first else ():
        if (other := stated.get(rename(key), name)) != name:
            raise ValueError(
                f"{first} was saved with {key} in {name}, but config.json says {other}. {_CAUSE}"
            )
    unrecorded = [path for path in paths if path not in records]
    if unrecorded and digest is not None:
        rows = (row for p in paths for row in _stored_samples(p, lambda k: rename(k) in stated))
        if _digest(rows) != digest:
            raise ValueError(
                f"{unrecorded[0]} does not hold the weights that config.json was saved with. "
                f"{_CAUSE} If you changed them on purpose, remove {SAMPLE_DIGEST} from config.json."
            )
