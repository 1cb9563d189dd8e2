"""Replacing a file or a folder all at once, or not at all."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .partials import partial_beside

_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def check_not_an_input(output: Path, inputs: Iterable[Path | None]) -> None:
    """By the files themselves, since links and letter case give one file many names."""
    for path in filter(None, inputs):
        is_same = False
        with suppress(OSError):
            is_same = output.samefile(path.expanduser())
        if is_same:
            raise FileExistsError(
                f"writing {output} would replace the input {path}; name a new file"
            )


@contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """The temporary name would mean nothing to whoever reads the error."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error


@contextmanager
def _blaming_for_writes(temporary: Path, target: Path) -> Iterator[None]:
    """A write that finds no room names no file. Other errors may be about other files."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITE_FAILURES and error.filename is None:
            error.filename = str(target)
        elif isinstance(error.filename, str):
            error.filename = error.filename.replace(str(temporary), str(target))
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
    with ExitStack() as stack:
        with _blaming(target):
            temporary = stack.enter_context(partial_beside(target))
            # Not tempfile's, which only their owner can read.
            temporary.touch(exist_ok=False)
        with _blaming_for_writes(temporary, target):
            yield temporary
        with _blaming(target):
            _flush_to_disk(temporary)
            if target.is_file() and not target.is_symlink():
                shutil.copymode(target, temporary)
            temporary.replace(target)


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
    with ExitStack() as stack:
        with _blaming(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(partial_beside(target))
            temporary.mkdir()
        with _blaming_for_writes(temporary, target):
            yield temporary
        with _blaming(target):
            for file in filter(Path.is_file, temporary.rglob("*")):
                _flush_to_disk(file)
            if target.is_dir():
                shutil.copymode(target, temporary)
            temporary.replace(target)
