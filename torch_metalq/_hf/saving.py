"""What a packed model adds to `save_pretrained`."""

import os
from pathlib import Path
from typing import Any

import torch.distributed
from safetensors import SafetensorError

from .weight_files import sort_metadata


def _weight_files(folder: Path) -> set[tuple[Path, int, int]]:
    """A file that is written again is another."""
    found = ((path, path.lstat()) for path in folder.glob("[!.]*.safetensors"))
    return {(path, status.st_ino, status.st_mtime_ns) for path, status in found}


def writes_files() -> bool:
    """Of a group of processes, transformers saves only in the first."""
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (is_in_group and torch.distributed.get_rank())


class Saving:
    """Comes before a model's class."""

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> Any:
        """As transformers' own. The same model gives the same bytes, and errors name the file."""
        folder = Path(save_directory)
        # The other processes would see files come and go.
        writes = writes_files()
        before = _weight_files(folder) if writes else set()
        try:
            result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        except SafetensorError as error:
            raise SafetensorError(
                f"cannot write {folder / 'model.safetensors'}, or a shard or variant of it: {error}"
            ) from error
        for path, *_ in _weight_files(folder) - before if writes else ():
            sort_metadata(path)
        return result
