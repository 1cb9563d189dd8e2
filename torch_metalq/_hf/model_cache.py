"""The models that were quantized as they loaded, kept for the next launch.

Each is an ordinary saved folder with one more file, which says what it was made from. That file's
time is that of the model's last use. Losing a model costs only time.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base.amounts import parse_size
from .._base.files import replacing_folder
from .._base.partials import partial_beside, remove_abandoned
from .._base.settings import cache_dir, word
from .._base.text import format_bytes

_LIMIT = "TORCH_METALQ_MODEL_CACHE"
_DEFAULT_LIMIT = "50GB"
# A cache must not be what fills the disk.
_SPARE_BYTES = 2 * 10**9
_RECORD = "made_from.json"
_NAME_DIGITS = 16


@dataclass(frozen=True)
class CachedModel:
    folder: Path
    # The model as its user named it, and the settings in words. Both are empty if it is damaged.
    name: str
    settings: str
    size: int
    last_used: float


def cache_limit() -> int:
    return parse_size(word(_LIMIT) or _DEFAULT_LIMIT, _LIMIT)


def cache_folder() -> Path:
    return cache_dir() / "models"


def folder_for(key: str) -> Path:
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:_NAME_DIGITS]


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _RECORD}


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if the model is absent, or if one of its files is missing or cut short."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
        if record["files"].items() <= _sizes(folder).items():
            return record
    return None


def mark_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder / _RECORD)


def cached_models() -> list[CachedModel]:
    """The latest used first. Only what `store` wrote: the folder may have other uses."""
    found = []
    for folder in cache_folder().glob("[0-9a-f]" * _NAME_DIGITS):
        # Another process may be removing it.
        with suppress(OSError):
            record = read_record(folder) or {"name": "", "settings": ""}
            size, last_used = sum(_sizes(folder).values()), (folder / _RECORD).stat().st_mtime
            found.append(CachedModel(folder, record["name"], record["settings"], size, last_used))
    return sorted(found, key=lambda model: -model.last_used)


def remove(folder: Path) -> None:
    """All at once, so that no reader finds half a model."""
    with suppress(FileNotFoundError), partial_beside(folder) as leaving:
        folder.rename(leaving)


def remove_leftovers() -> None:
    """Those of writers that were killed."""
    remove_abandoned(cache_folder())


def _make_room(size: int) -> None:
    limit = cache_limit()
    if size > limit:
        raise OSError(f"its {format_bytes(size)} exceed {_LIMIT}, which is {format_bytes(limit)}")
    cache_folder().mkdir(parents=True, exist_ok=True)
    remove_leftovers()
    models, free = cached_models(), shutil.disk_usage(cache_folder()).free
    held = sum(model.size for model in models)
    if size + _SPARE_BYTES > free + held:
        raise OSError(f"it takes {format_bytes(size)}, and the disk has {format_bytes(free)} free")
    room = min(limit, free + held - _SPARE_BYTES) - size
    while held > room:
        oldest = models.pop()
        remove(oldest.folder)
        held -= oldest.size


def store(
    folder: Path, size: int, write: Callable[[Path], None], record: Mapping[str, Any]
) -> None:
    """`write` fills a folder with about `size` bytes. Raises OSError if they cannot be kept."""
    if read_record(folder):
        return
    if folder.exists():
        remove(folder)
    _make_room(size)
    try:
        with replacing_folder(folder) as partial:
            write(partial)
            (partial / _RECORD).write_text(json.dumps({**record, "files": _sizes(partial)}))
    except OSError:
        # Another launch may have stored the same model meanwhile.
        if not read_record(folder):
            raise
    # Others may have stored theirs meanwhile, too.
    _make_room(0)
