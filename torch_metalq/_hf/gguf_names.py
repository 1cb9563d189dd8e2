"""Which of the GGUF files in a repository or a folder a name such as `OWNER/REPO:Q4_K_M` means."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

import huggingface_hub

from .._base.text import format_names

# llama.cpp's choice too.
_USUAL = "Q4_K_M"
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
# Hidden files, projectors, calibration data and prediction heads lie beside the models.
_NO_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$|^mtp-")


def files_in(folder: Path) -> list[str]:
    """A publisher may give each precision a folder of its own."""
    return [path.relative_to(folder).as_posix() for d in ("*", "*/*") for path in folder.glob(d)]


def files_on_hub(repository: str) -> list[str]:
    """Without a connection, those that have been downloaded."""
    try:
        return huggingface_hub.list_repo_files(repository)
    except Exception as error:
        with suppress(OSError):
            folder = huggingface_hub.snapshot_download(
                repository, local_files_only=True, allow_patterns=[]
            )
            return files_in(Path(folder))
        raise OSError(f"cannot list the files of {repository}: {error}") from error


def _models(files: Iterable[str]) -> dict[str, str]:
    """Each with its own name in lower case."""
    named = {file: PurePath(file).name.lower() for file in sorted(files)}
    return {
        file: name
        for file, name in named.items()
        if name.endswith(".gguf") and not (_NO_MODEL.search(name) or _LATER_SHARD.search(name))
    }


def holds_only_gguf(files: list[str]) -> bool:
    has_others = any("/" not in file and file.endswith((".safetensors", ".bin")) for file in files)
    return not has_others and bool(_models(files))


def choose_gguf(place: str, files: Iterable[str], tag: str | None) -> str:
    """Without a tag, it is the only model there, or else the usual precision."""
    models = _models(files)
    if not models:
        raise ValueError(f"{place} has no GGUF file; to quantize it, give a format and no :{tag}")
    if tag is None and len(models) == 1:
        return next(iter(models))
    wanted = tag or _USUAL
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted.lower())}(?=[.-])")
    stems = {
        file: name[: m.start()] for file, name in models.items() if (m := pattern.search(name))
    }
    if not stems:
        raise ValueError(f"{place} has no {wanted} file; it has {format_names(models, most=30)}")
    # Beside model-Q4_K_M there may be a model-UD-Q4_K_M, which has a tag of its own.
    plainest = min(stems, key=lambda file: len(stems[file]))
    rivals = [stem for file, stem in stems.items() if file != plainest]
    if any(stem == stems[plainest] or not stem.startswith(stems[plainest]) for stem in rivals):
        raise ValueError(
            f"{place} has several {wanted} files: {format_names(stems, most=8)}. Name one, as in "
            f"{place}/{plainest}"
        )
    return plainest
