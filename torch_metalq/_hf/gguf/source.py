"""From a path, or a repository on the Hub and a file name, to an open file."""

import os
import re
from pathlib import Path

import huggingface_hub

from ..._base.text import format_names
from ..._gguf import GgufFile, open_gguf, shard_names

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _download(repository: str, filename: str) -> Path:
    paths = [huggingface_hub.hf_hub_download(repository, name) for name in shard_names(filename)]
    return Path(paths[0])


def _locate(source: str | os.PathLike[str], filename: str | None) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        if filename is not None:
            return path / filename
        names = format_names(sorted(file.name for file in path.glob("*.gguf")), most=8)
        advice = f"give one of its files as `filename`: {names}" if names else "it has no GGUF file"
        raise ValueError(f"{path} is a folder; {advice}")
    if path.exists():
        if filename is not None:
            raise ValueError(f"{path} is a file, so it cannot hold {filename}")
        return path
    is_repository = isinstance(source, str) and _REPOSITORY.fullmatch(source)
    if is_repository and filename is not None:
        return _download(str(source), filename)
    could_be_meant = is_repository and path.suffix.lower() != ".gguf"
    advice = "; for a repository on the Hub, give `filename` too" if could_be_meant else ""
    raise FileNotFoundError(f"there is no file or folder {path}{advice}")


def open_source(
    source: str | os.PathLike[str], filename: str | None, compact: bool = False
) -> GgufFile:
    return open_gguf(_locate(source, filename), compact)
