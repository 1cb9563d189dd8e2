"""`torch-metalq bench moe`."""

import argparse
from typing import Any

from ..._bench import MoeShape, bench_moe
from ..._ops import check_expert_count
from .. import options
from .shared import add_kernel_options, print_json, print_table, rows_of, timing
from .tables import moe_table

DEFAULT_SHAPE = MoeShape(128, 2048, 768, 8)


def add_parser(benchmarks: Any) -> None:
    moe = benchmarks.add_parser(
        "moe",
        help="QuantMoE beside transformers' experts and torch._grouped_mm",
        description="Time a whole layer of experts, routing included, on random routings.",
    )
    moe.set_defaults(run=_run_moe)
    for size, default in DEFAULT_SHAPE._asdict().items():
        flag = f"--{size.replace('_', '-')}"
        moe.add_argument(
            flag, type=options.positive_int, default=default, help=f"default: {default}"
        )
    add_kernel_options(moe, tokens=[1, 64, 512], formats=["q4_0"])


def describe(shape: MoeShape) -> str:
    return ", ".join(f"{name} {size}" for name, size in shape._asdict().items())


def _run_moe(arguments: argparse.Namespace) -> None:
    shape = MoeShape(*(getattr(arguments, size) for size in MoeShape._fields))
    check_expert_count(shape.experts)
    if shape.top_k > shape.experts:
        raise ValueError(f"--top-k is {shape.top_k}, but there are only {shape.experts} experts")
    with timing(arguments, [shape.hidden, shape.intermediate]) as (device, dtype, rotated):
        results = bench_moe(shape, arguments.tokens, arguments.format, [dtype], device, rotated)
    if arguments.json:
        print_json(device, results, **shape._asdict())
    else:
        print_table(device, describe(shape), moe_table(rows_of(results)))
