"""`torch-metalq bench linear`."""

import argparse
import re
from typing import Any

from tqdm.auto import tqdm

from ..._bench import bench_linear, int4_takes, read_rate
from .shared import add_kernel_options, print_json, print_table, rows_of, timing
from .tables import linear_table


def _shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower()):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected ROWSxK, such as 14336x4096, got {text!r}")


def add_parser(benchmarks: Any) -> None:
    linear = benchmarks.add_parser(
        "linear",
        help="our linear beside torch's bfloat16 and int4 ones",
        description="Time our linear beside torch's, with the weights rotated past the cache.",
    )
    linear.set_defaults(run=_run_linear)
    linear.add_argument(
        "--shape",
        type=_shape,
        nargs="+",
        default=[(14336, 4096), (4096, 14336)],
        metavar="ROWSxK",
        help="default: 14336x4096 4096x14336",
    )
    add_kernel_options(linear, tokens=[1], formats=["q4_0", "q8_0", "bf16"])


def _run_linear(arguments: argparse.Namespace) -> None:
    with timing(arguments, [width for _, width in arguments.shape]) as (device, dtype, rotated):
        rate = read_rate(device, 2 * rotated)
        results = [
            result
            for shape in tqdm(arguments.shape, "Timing", unit=" shapes", disable=None, leave=False)
            for result in bench_linear(
                shape, arguments.tokens, arguments.format, [dtype], device, rotated, rate
            )
        ]
    if arguments.json:
        print_json(device, results, read_gb_per_s=rate / 1e9)
        return
    print_table(device, f"read rate {rate / 1e9:.1f} GB/s", linear_table(rows_of(results)))
    if not all(int4_takes(*shape) for shape in arguments.shape):
        print("\ntorch int4 is left out where rows are not a multiple of 16, or K of 128.")
