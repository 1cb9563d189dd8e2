"""How a saved folder's config.json names this library, and the layout that the folder has."""

from collections.abc import Mapping
from typing import Any

METHOD = "metalq"
FORMAT_VERSION = 1


def check_format_version(quantization_config: Mapping[str, Any], source: object) -> None:
    version = quantization_config.get("format_version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"{source}: format_version must be a positive integer, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format_version {version}, and this torch-metalq reads up to "
            f"{FORMAT_VERSION}; upgrade torch-metalq"
        )
