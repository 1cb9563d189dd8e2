"""A decoding loop that does little besides running the model."""

from .caches import cache_argument, replayable_cache, replayable_capacity
from .compilation import CompilationError
from .loop import lean_generate

__all__ = [
    "CompilationError",
    "cache_argument",
    "lean_generate",
    "replayable_cache",
    "replayable_capacity",
]
