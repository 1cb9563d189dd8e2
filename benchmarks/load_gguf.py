"""The time and the peak memory of loading a GGUF model onto the CPU, beyond the imports.

python benchmarks/load_gguf.py MODEL.gguf [--rounds 3]
"""

import argparse
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple


class Round(NamedTuple):
    import_seconds: float
    seconds: float
    processor_seconds: float
    extra_bytes: int
    file_bytes: int


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure(path: str) -> Round:
    """Imports are made here, so that the parent's memory is no part of the child's peak."""
    start = time.perf_counter()
    from torch_metalq._gguf import open_gguf
    from torch_metalq._hf.gguf import load_gguf

    imported, processor, before = time.perf_counter(), time.process_time(), peak_bytes()
    load_gguf(path, device="cpu")
    return Round(
        imported - start,
        time.perf_counter() - imported,
        time.process_time() - processor,
        peak_bytes() - before,
        sum(shard.stat().st_size for shard in open_gguf(path).paths),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    # A process has one peak, so each round gets its own. Round 0 fills the page cache.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = list(pool.map(measure, [arguments.path] * (1 + arguments.rounds)))[1:]
    median = Round(*map(statistics.median, zip(*rounds, strict=True)))
    peak = max(result.extra_bytes for result in rounds)
    print(f"{arguments.path}: {median.file_bytes / 1e6:.0f} MB, from the page cache")
    print(f"imports  {median.import_seconds:.2f} s")
    print(f"loading  {median.seconds:.2f} s ({median.processor_seconds:.2f} s of processor time)")
    print(
        f"peak     {peak / 1e6:.0f} MB beyond the imports, {peak / median.file_bytes:.3f}x the file"
    )


if __name__ == "__main__":
    main()
