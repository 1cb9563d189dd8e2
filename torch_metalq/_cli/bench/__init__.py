"""`torch-metalq bench`."""

from typing import Any

from . import everything, kv, linear, model, moe


def add_parser(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time kernels and models on this machine")
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for benchmark in (linear, moe, kv, model, everything):
        benchmark.add_parser(benchmarks)
