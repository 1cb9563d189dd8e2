"""Replacing a file or a folder all at once, or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Leaves room for the suffix within the 255 bytes that a name may take.
_NAME_CHARACTERS = 48
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:_NAME_CHARACTERS]}.{secrets.token_hex(6)}.partial")


@contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """The temporary name would mean nothing to whoever reads the error."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error


@contextmanager
def _blaming_for_room(target: Path) -> Iterator[None]:
    """A write that finds no room names no file. Other errors may be about other files."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = str(target)
        raise


def _flush_to_disk(path: Path) -> None:
    """Or a power cut could keep the new name and lose its contents."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty file beside `path`, which takes its place if the block ends without error.

    A symlink is itself replaced. What it points to, perhaps a blob of the Hub's cache, is left.
    """
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; name a file to write")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{target} is a device, pipe or socket; name a file to write")
    temporary = _beside(target)
    try:
        with _blaming(target):
            # Not tempfile's, which only their owner can read.
            temporary.touch(exist_ok=False)
        with _blaming_for_room(target):
            yield temporary
        with _blaming(target):
            _flush_to_disk(temporary)
            if target.is_file() and not target.is_symlink():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _vacant_folder(path: Path) -> Path:
    """Where the folder really goes: a rename cannot put one in a symlink's place."""
    try:
        path.lstat()
    except FileNotFoundError:
        return path
    if not path.is_dir():
        kind = "a file" if path.exists() else "a broken link"
        raise FileExistsError(f"{path} is {kind}; name a new or empty folder")
    if any(path.iterdir()):
        raise FileExistsError(f"{path} is not empty; name a new or empty folder")
    real = path.resolve()
    # The first cannot be renamed over, and the second would leave the shell in a deleted folder.
    if real.is_mount() or real.samefile("."):
        kind = "a mount point" if real.is_mount() else "the current folder"
        raise FileExistsError(f"{path} is {kind}; name a new folder inside it")
    return real


@contextmanager
def replacing_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder beside `path`, which takes its place if the block ends without error.

    `path` must be absent or an empty folder, so nothing is ever lost. Missing parents are made.
    """
    target = _vacant_folder(Path(path).expanduser().absolute())
    temporary = _beside(target)
    try:
        with _blaming(target):
            temporary.mkdir(parents=True)
        with _blaming_for_room(target):
            yield temporary
        with _blaming(target):
            for file in filter(Path.is_file, temporary.rglob("*")):
                _flush_to_disk(file)
            if target.is_dir():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
