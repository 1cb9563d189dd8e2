"""`torch-metalq bench`."""

import argparse
import json
import re
from dataclasses import asdict
from typing import Any

import torch
from tqdm.auto import tqdm

from .._backends import backend, device_name, present_device
from .._bench import LinearResult, bench_linear, int4_takes, read_rate
from .._formats import FORMATS
from .._text import format_table
from . import options


def _shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower()):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected ROWSxK, such as 14336x4096, got {text!r}")


def add_parser(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time the kernels on this machine")
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    parser = benchmarks.add_parser(
        "linear",
        help="our linear beside torch's bfloat16 and int4 ones",
        description="Time our linear beside torch's, with the weights rotated past the cache.",
    )
    parser.set_defaults(run=_run_linear)
    parser.add_argument(
        "--shape",
        type=_shape,
        nargs="+",
        default=[(14336, 4096), (4096, 14336)],
        metavar="ROWSxK",
        help="default: 14336x4096 4096x14336",
    )
    parser.add_argument(
        "--tokens", type=options.positive_int, nargs="+", default=[1], help="default: 1"
    )
    parser.add_argument(
        "--format",
        type=options.format_name,
        nargs="+",
        default=["q4_0", "q8_0", "bf16"],
        help="default: q4_0 q8_0 bf16",
    )
    options.add_device(parser)
    parser.add_argument(
        "--dtype",
        type=options.float_dtype,
        help="of our activations (default: float32 on the CPU, float16 on a GPU)",
    )
    parser.add_argument(
        "--rotate-mb",
        type=options.positive_int,
        default=500,
        help="megabytes of weights to cycle through (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _table(results: list[LinearResult]) -> str:
    header = ("rows x K", "tokens", "kernel", "x", "us", "GB/s", "of read rate", "vs bf16")
    lines = [
        (
            f"{result.rows}x{result.width}",
            str(result.tokens),
            result.kernel,
            result.dtype,
            f"{result.microseconds:.1f}",
            f"{result.gb_per_s:.1f}",
            f"{result.share_of_read_rate:.0%}",
            f"{result.speedup_over_bf16:.2f}x",
        )
        for result in results
    ]
    return format_table([header, *lines], "<><<>>>>")


def _run_linear(arguments: argparse.Namespace) -> None:
    device = present_device(arguments.device)
    for _, width in arguments.shape:
        for format in arguments.format:
            FORMATS[format].row_bytes(width)
    dtype = arguments.dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    rotated = arguments.rotate_mb * 10**6
    machine = {"device": device_name(device), "backend": backend(device)}

    # CUDA graphs capture on the current device.
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        rate = read_rate(device, 2 * rotated)
        results = [
            result
            for shape in tqdm(arguments.shape, "Timing", unit=" shapes", disable=None, leave=False)
            for result in bench_linear(
                shape, arguments.tokens, arguments.format, dtype, device, rotated, rate
            )
        ]

    if arguments.json:
        facts = {**machine, "torch": torch.__version__, "read_gb_per_s": rate / 1e9}
        print(json.dumps({**facts, "results": [asdict(result) for result in results]}, indent=2))
        return
    print(f"{machine['device']}; backend {machine['backend']}; torch {torch.__version__}")
    print(f"read rate {rate / 1e9:.1f} GB/s\n")
    print(_table(results))
    if not all(int4_takes(*shape) for shape in arguments.shape):
        print("\ntorch int4 is left out where rows are not a multiple of 16, or K of 128.")
