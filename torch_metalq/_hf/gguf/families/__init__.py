"""The architectures, in most cases one row for each transformers model type, and their projectors.

Every module here is found by itself, and lists its own in `ROWS`. No other code names one.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata, quote
from ..architecture import Architecture
from ..projector import ARCHITECTURE, Projector


def _rows() -> list[Architecture | Projector]:
    families = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return [row for family in families for row in family.ROWS]


@cache
def architectures() -> dict[str, Architecture]:
    """By model type. A row that suits only some models of its type adds its own name."""
    return {
        f"{row.model_type} as {row.name}" if row.suits else row.model_type: row
        for row in _rows()
        if isinstance(row, Architecture)
    }


@cache
def projectors() -> list[Projector]:
    return [row for row in _rows() if isinstance(row, Projector)]


def architecture_of(file: GgufFile) -> Architecture:
    name = Metadata(file.metadata, "general").text("architecture")
    if name == ARCHITECTURE:
        raise GgufError("it is a projector; give the language model's file, which it goes with")
    for row in sorted(architectures().values(), key=lambda row: row.applies is None):
        if row.name == name and (row.applies is None or row.applies(file)):
            return row
    known = ", ".join(sorted({row.name for row in architectures().values()}))
    raise GgufError(
        f"unknown architecture {quote(name)}; the known ones are {known}. If transformers runs "
        "this model, give its original checkpoint in place of the GGUF file, and that is "
        "quantized as it loads"
    )


def model_type_of(config: Any) -> str:
    """That of its text model, as `architectures` knows it."""
    text = config.get_text_config()
    return str(getattr(text, "stands_for", text.model_type))


def architecture_for(config: Any) -> Architecture | None:
    rows = [row for row in architectures().values() if row.model_type == model_type_of(config)]
    rows.sort(key=lambda row: row.suits is None)
    return next((row for row in rows if not row.suits or row.suits(row.as_built(config))), None)


def architecture_to_save(config: Any) -> Architecture:
    if (architecture := architecture_for(config)) is None:
        kinds = sorted({row.model_type for row in architectures().values()})
        raise ValueError(
            f"a {config.model_type} model cannot be saved as GGUF; those that can are "
            f"{', '.join(kinds)}. Any model can be saved as a folder"
        )
    return architecture
