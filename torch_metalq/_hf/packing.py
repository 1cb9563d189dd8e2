"""What a user asks of a model that is quantized as it loads."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from inspect import getfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.settings import source_dir
from .._base.text import format_bytes, format_names
from .._formats import check_has_encoder
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .._quantize.calibration import (
    DEFAULT_CALIBRATION_WINDOWS,
    calibration_windows,
    importance_on,
    naming_text,
)
from .._quantize.sizing import Growth, Size


@dataclass(frozen=True)
class Calibration:
    # Or token ids that are cut into windows already.
    text: str | Tensor
    windows: int = DEFAULT_CALIBRATION_WINDOWS
    # What errors call the text.
    origin: str = field(default="the calibration text", compare=False)

    def token_windows(self, model: Any, tokenizer: Any) -> Tensor:
        with naming_text(self.origin):
            return calibration_windows(model, self.text, tokenizer, self.windows)

    def importance(self, model: Any, tokenizer: Any) -> dict[str, Tensor]:
        """From a float model."""
        return importance_on(model, self.token_windows(model, tokenizer), progress=True)


@dataclass(frozen=True)
class Packing:
    """Every field is part of the key under which the result is cached."""

    format: str | None = None
    skip: tuple[str, ...] = ()
    overrides: Mapping[str, str] = field(default_factory=dict)
    importance: Mapping[str, Tensor] | Path | None = None
    calibration: Calibration | None = None
    # The most bytes of weights, in place of a format.
    size: int | None = None
    growth: Growth = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Before anything is downloaded or calibrated.
        check_has_encoder(find_recipe(self.recipe).base, "a model")
        for name in self.overrides.values():
            find_recipe(name)
        if self.size is not None and self.format is not None:
            raise ValueError("a size chooses the formats, so give it or a format, not both")
        if self.calibration and self.importance is not None:
            raise ValueError("give `calibration` or `importance`, not both")

    @property
    def recipe(self) -> str:
        return find_recipe(DEFAULT_RECIPE if self.format is None else self.format).name

    @property
    def choice(self) -> str | Size:
        return self.recipe if self.size is None else Size(self.size, growth=self.growth)

    @property
    def title(self) -> str:
        return self.recipe if self.size is None else f"at most {format_bytes(self.size)}"

    @property
    def asks_anything(self) -> bool:
        """If not, a packed model stays as it is, and a float one gets the default recipe."""
        return bool(self.format or self._others())

    def windows_for(self, model: Any, tokenizer: Any) -> Tensor | None:
        return self.calibration.token_windows(model, tokenizer) if self.calibration else None

    def _others(self) -> dict[str, Any]:
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "format"}
        return {name: value for name, value in given.items() if value not in (None, (), {})}

    def describe(self) -> str:
        overrides = [f"{glob}={name}" for glob, name in self.overrides.items()]
        parts = [
            self.title,
            self.skip and f"skipping {format_names(self.skip)}",
            overrides and f"with {format_names(overrides)}",
            self.importance and "with importance",
            self.calibration and "calibrated",
        ]
        return ", ".join(str(part) for part in parts if part)

    def key(self) -> str:
        """The same only if the same float model would give the same bytes."""
        return json.dumps([self.recipe, _by_value(self._others()), _quantizer_digest()])


def _by_value(value: Any) -> Any:
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, Tensor):
        plain = value.detach().to("cpu").to(torch.float64).contiguous().numpy()
        return [plain.shape, hashlib.sha256(plain.data).hexdigest()]
    if is_dataclass(value):
        return [_by_value(getattr(value, each.name)) for each in fields(value) if each.compare]
    if isinstance(value, Mapping):
        # As pairs, because the order of overrides matters.
        return [[str(name), _by_value(each)] for name, each in value.items()]
    return value if isinstance(value, str | int | float | tuple | None) else repr(value)


def _quantizer_digest() -> str:
    """Of the code that decides a model's bytes, so that a better release quantizes again."""
    digest = hashlib.sha256()
    packages = (Path(getfile(each)).parent for each in (check_has_encoder, calibration_windows))
    for folder in (source_dir("csrc") / "encoders", *packages, Path(__file__).parent / "foreign"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
