"""Where the shipped sources and the per-user cache live."""

import os
import sys
from pathlib import Path
from typing import Literal

_PACKAGE_DIR = Path(__file__).resolve().parent.parent


def source_dir(name: Literal["csrc", "shaders"]) -> Path:
    """Return a folder of sources: inside the package once installed, beside it in a checkout."""
    installed = _PACKAGE_DIR / f"_{name}"
    return installed if installed.is_dir() else _PACKAGE_DIR.parent / name


def cache_dir() -> Path:
    """Return the folder for compiled kernels. It may not exist yet."""
    if override := os.environ.get("TORCH_METALQ_CACHE"):
        return Path(override).expanduser().absolute()
    return _user_cache_dir(sys.platform) / "torch_metalq"


def _user_cache_dir(platform: str) -> Path:
    if platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
