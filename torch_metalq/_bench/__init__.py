"""Benchmarks. Each times its contenders side by side in one run."""

from .linear import LinearResult, bench_linear, int4_takes
from .timing import read_rate

__all__ = ["LinearResult", "bench_linear", "int4_takes", "read_rate"]
