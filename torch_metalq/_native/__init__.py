"""Builds and loads the native code in csrc/."""

from .paths import cache_dir, source_dir

__all__ = ["cache_dir", "source_dir"]
