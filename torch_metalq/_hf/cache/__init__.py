"""The packed key-value cache, as transformers' models take it."""

from .cache import QuantKVCache

__all__ = ["QuantKVCache"]
