"""Benchmarks. Each times its contenders side by side in one run."""

from .linear import LinearResult, bench_linear, int4_takes
from .moe import MoeResult, MoeShape, bench_moe
from .timing import read_rate

__all__ = [
    "LinearResult",
    "MoeResult",
    "MoeShape",
    "bench_linear",
    "bench_moe",
    "int4_takes",
    "read_rate",
]
