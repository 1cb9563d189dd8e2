"""What the environment decides: the TORCH_METALQ_* settings, the folders, and strictness."""

import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

PREFIX = "TORCH_METALQ_"
_PACKAGE_DIR = Path(__file__).resolve().parent.parent
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def word(name: str) -> str:
    """The setting in lower case; empty if it is not set."""
    return os.environ.get(name, "").strip().lower()


def choice(name: str, choices: Sequence[str], wanted: str | None = None) -> str:
    if (value := word(name)) and value not in choices:
        raise ValueError(f"{name} must be {wanted or ' or '.join(choices)}, got {value!r}")
    return value


def switch(name: str, default: bool) -> bool:
    value = choice(name, _ON + _OFF, "0 or 1")
    return value in _ON if value else default


def count(name: str, of: str, default: int) -> int:
    value = word(name) or str(default)
    if not value.isdecimal() or int(value) >= 2**63:
        raise ValueError(f"{name} must be a number of {of}, or 0; got {value!r}")
    return int(value)


def source_dir(name: Literal["csrc", "shaders"]) -> Path:
    """A folder of sources: inside the package once installed, beside it in a checkout."""
    installed = _PACKAGE_DIR / f"_{name}"
    return installed if installed.is_dir() else _PACKAGE_DIR.parent / name


def cache_dir() -> Path:
    """The folder for compiled kernels. It may not exist yet."""
    if override := os.environ.get("TORCH_METALQ_CACHE"):
        return Path(override).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "torch_metalq"
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches.absolute() / "torch_metalq"


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def fall_back(problem: str, instead: str) -> None:
    """Say that `instead` will be used because of `problem`, or raise in strict mode."""
    # Any word but a no means yes, since an error about the setting would hide the problem.
    if word("TORCH_METALQ_STRICT") not in ("", *_OFF):
        raise RuntimeError(f"{problem}\nTORCH_METALQ_STRICT is set, so {instead} is not used.")
    warn_once(f"torch-metalq is using {instead}, because {problem}")
