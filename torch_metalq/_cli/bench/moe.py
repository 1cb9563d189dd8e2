"""`torch-metalq bench moe`."""

import argparse
from typing import Any

from ..._bench import MoeResult, MoeShape, bench_moe
from ..._ops import check_expert_count
from ..._text import format_table
from .. import options
from .shared import add_kernel_options, print_json, print_table, timing


def add_parser(benchmarks: Any) -> None:
    moe = benchmarks.add_parser(
        "moe",
        help="QuantMoE beside transformers' experts and torch._grouped_mm",
        description="Time a whole layer of experts, routing included, on random routings.",
    )
    moe.set_defaults(run=_run_moe)
    for size, default in MoeShape(128, 2048, 768, 8)._asdict().items():
        flag = f"--{size.replace('_', '-')}"
        moe.add_argument(
            flag, type=options.positive_int, default=default, help=f"default: {default}"
        )
    add_kernel_options(moe, tokens=[1, 64, 512], formats=["q4_0"])


def _moe_table(results: list[MoeResult]) -> str:
    header = ("tokens", "kernel", "x", "us", "GB/s", "vs transformers")
    lines = [
        (
            *(str(result.tokens), result.kernel, result.dtype),
            *(f"{result.microseconds:.1f}", f"{result.gb_per_s:.1f}"),
            f"{result.speedup_over_transformers:.2f}x",
        )
        for result in results
    ]
    return format_table([header, *lines], "><<>>>")


def _run_moe(arguments: argparse.Namespace) -> None:
    shape = MoeShape(*(getattr(arguments, size) for size in MoeShape._fields))
    check_expert_count(shape.experts)
    if shape.top_k > shape.experts:
        raise ValueError(f"--top-k is {shape.top_k}, but there are only {shape.experts} experts")
    with timing(arguments, [shape.hidden, shape.intermediate]) as (device, dtype, rotated):
        results = bench_moe(shape, arguments.tokens, arguments.format, dtype, device, rotated)
    if arguments.json:
        print_json(device, results, **shape._asdict())
    else:
        sizes = ", ".join(f"{name} {size}" for name, size in shape._asdict().items())
        print_table(device, sizes, _moe_table(results))
