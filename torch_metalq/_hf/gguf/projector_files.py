"""Which file is a model's projector, in a folder or on the Hub."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub

from ..._base.text import format_names
from ..._gguf import GgufError, GgufFile, about, open_gguf, quote
from .vision import Vision, projector_for

# False is none, True the one that goes with the model, and anything else a file's name.
Mmproj = bool | str | os.PathLike[str]

_MARK = "mmproj"
# The preferred first: the smallest that loses next to nothing.
_PRECISIONS = ("q8_0", "f16", "fp16", "bf16", "f32", "fp32")
_PRECISION = re.compile(r"(?<![a-z0-9])(b?fp?\d\d|i?q\d(_[a-z0-9]+)*)(?=\.gguf$)")
_ADVICE = "name the right one with mmproj= or --mmproj"


def projector_beside(path: Path) -> Path:
    """Where `save_gguf` puts it."""
    return path.with_name(f"{_MARK}-{path.name}")


def _is_named_as_one(name: str) -> bool:
    own = PurePath(name).name.lower()
    # macOS leaves a hidden twin beside each file on a foreign disk.
    return _MARK in own and own.endswith(".gguf") and not own.startswith(".")


def _one_of(names: list[str], model: str) -> str:
    """Publishers offer one projector in several precisions. Between two others we never guess."""
    if own := [n for n in names if PurePath(n).name == projector_beside(Path(model)).name]:
        return own[0]
    if len({_PRECISION.sub("", name.lower()) for name in names}) > 1:
        listed = format_names([PurePath(name).name for name in names], most=8)
        raise ValueError(f"several projectors may go with {model}: {listed}; {_ADVICE}")

    def rank(name: str) -> int:
        found = _PRECISION.search(name.lower())
        return (
            _PRECISIONS.index(found[0]) if found and found[0] in _PRECISIONS else len(_PRECISIONS)
        )

    return min(names, key=rank)


def _title(file: GgufFile) -> str:
    return re.sub(r"[\W_]", "", str(file.metadata.get("general.name", "")).lower())


def _fitting(
    paths: Iterable[Path], text_file: GgufFile, text_config: Any, faults: list[str]
) -> dict[str, Vision]:
    """By their paths. Why each of the others does not fit is added to `faults`."""
    fitting = {}
    for path in paths:
        try:
            fitting[str(path)] = Vision.of(open_gguf(path), text_file, text_config)
        except (GgufError, OSError) as error:
            faults.append(str(error))
    return fitting


def _best(fitting: Mapping[str, Vision], text_file: GgufFile) -> Vision:
    namesakes = [path for path, each in fitting.items() if _title(each.file) == _title(text_file)]
    chosen = fitting[_one_of(namesakes or list(fitting), text_file.path.name)]
    if not namesakes and _title(text_file) and _title(chosen.file):
        own, other = (quote(f.metadata["general.name"]) for f in (text_file, chosen.file))
        warnings.warn(
            f"{chosen.file.path} has the right sizes, but was made for {other} and not for {own}; "
            f"if that is another model, {_ADVICE}",
            stacklevel=4,
        )
    return chosen


def _download(repository: str, model: str) -> list[Path]:
    names = sorted(filter(_is_named_as_one, huggingface_hub.list_repo_files(repository)))
    nearest = [name for name in names if PurePath(name).parent == PurePath(model).parent] or names
    if not nearest:
        return []
    return [Path(huggingface_hub.hf_hub_download(repository, _one_of(nearest, model)))]


def _named(mmproj: str | os.PathLike[str], root: Path, repository: str | None) -> Path:
    path = Path(mmproj).expanduser()
    if found := next((each for each in (path, root / path) if each.is_file()), None):
        return found
    if repository and not path.is_absolute():
        return Path(huggingface_hub.hf_hub_download(repository, os.fspath(mmproj)))
    raise FileNotFoundError(f"there is no file {path}")


def find_vision(
    mmproj: Mmproj,
    text_file: GgufFile,
    text_config: Any,
    source: str | os.PathLike[str],
    filename: str | None,
) -> Vision:
    """`source` and `filename` are as `load_gguf` was given them, and led to `text_file`."""
    with about(text_file.path):
        projector_for(text_config)
    repository = None if Path(source).expanduser().exists() else os.fspath(source)
    folder = text_file.path.parent
    # A repository keeps its projector at the top, even if each precision has a folder.
    root = text_file.path.parents[len(PurePath(filename).parts) - 1] if filename else folder
    if not isinstance(mmproj, bool):
        return Vision.of(open_gguf(_named(mmproj, root, repository)), text_file, text_config)
    faults: list[str] = []
    # What has been downloaded comes first, so that no connection is needed the next time.
    for place in dict.fromkeys((folder, root)):
        paths = sorted(path for path in place.iterdir() if _is_named_as_one(path.name))
        if fitting := _fitting(paths, text_file, text_config, faults):
            return _best(fitting, text_file)
    paths = _download(repository, filename) if repository and filename else []
    if fitting := _fitting(paths, text_file, text_config, faults):
        return _best(fitting, text_file)
    advice = f"put its {_MARK} file in the same folder, or {_ADVICE}"
    causes = "; ".join(dict.fromkeys([*faults, advice]))
    raise ValueError(f"found no projector for {text_file.path}; {causes}")
