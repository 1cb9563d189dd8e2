"""Work that several test processes share."""

import shutil
from collections.abc import Callable
from pathlib import Path

import filelock


def made_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`folder`, which `fill` fills unless some process has. It appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(folder)
    return folder
