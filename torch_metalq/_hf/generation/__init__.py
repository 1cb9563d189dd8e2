"""Greedy search and sampling on a recorded step, which is what a packed model's `generate` runs."""

from .caches import cache_argument
from .loop import lean_generate
from .report import GenerationReport, explain

__all__ = ["GenerationReport", "cache_argument", "explain", "lean_generate"]
