"""Reuses what earlier calls of `generate` computed for the start of a prompt."""

from .cache import PrefixCache

__all__ = ["PrefixCache"]
