"""The architectures, one row for each transformers model type.

Every module here is found by itself, and lists its own in `ROWS`. No other code names one.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata, quote
from ..architecture import Architecture


@cache
def architectures() -> dict[str, Architecture]:
    """By model type."""
    families = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {row.model_type: row for family in families for row in family.ROWS}


def architecture_of(file: GgufFile) -> Architecture:
    name = Metadata(file.metadata, "general").text("architecture")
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


def architecture_to_save(config: Any) -> Architecture:
    if (model_type := model_type_of(config)) not in architectures():
        raise ValueError(
            f"a {config.model_type} model cannot be saved as GGUF; those that can are "
            f"{', '.join(sorted(architectures()))}. Any model can be saved as a folder"
        )
    return architectures()[model_type]
