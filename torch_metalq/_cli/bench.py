"""`torch-metalq bench`."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from tqdm.auto import tqdm

from .._backends import backend, device_name, present_device
from .._bench import (
    LinearResult,
    MoeResult,
    MoeShape,
    bench_linear,
    bench_moe,
    int4_takes,
    read_rate,
)
from .._formats import FORMATS
from .._ops import check_expert_count
from .._text import format_table
from . import options


def _shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower()):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected ROWSxK, such as 14336x4096, got {text!r}")


def add_parser(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time the kernels on this machine")
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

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
    _add_shared_options(linear, tokens=[1], formats=["q4_0", "q8_0", "bf16"])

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
    _add_shared_options(moe, tokens=[1, 64, 512], formats=["q4_0"])


def _add_shared_options(parser: Any, tokens: list[int], formats: list[str]) -> None:
    for flag, kind, default in (
        ("--tokens", options.positive_int, tokens),
        ("--format", options.format_name, formats),
    ):
        shown = " ".join(map(str, default))
        parser.add_argument(flag, type=kind, nargs="+", default=default, help=f"default: {shown}")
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


def _linear_table(results: list[LinearResult]) -> str:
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


@contextmanager
def _timing(
    arguments: argparse.Namespace, widths: Sequence[int]
) -> Iterator[tuple[torch.device, torch.dtype, int]]:
    """Gives the device, the activations' dtype, and the bytes to rotate through."""
    device = present_device(arguments.device)
    for width in widths:
        for format in arguments.format:
            FORMATS[format].row_bytes(width)
    dtype = arguments.dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    # CUDA graphs capture on the current device.
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield device, dtype, arguments.rotate_mb * 10**6


def _print_json(device: torch.device, results: Sequence[Any], **facts: object) -> None:
    machine = {
        "device": device_name(device),
        "backend": backend(device),
        "torch": torch.__version__,
    }
    print(json.dumps({**machine, **facts, "results": list(map(asdict, results))}, indent=2))


def _print_table(device: torch.device, facts: str, table: str) -> None:
    print(f"{device_name(device)}; backend {backend(device)}; torch {torch.__version__}")
    print(f"{facts}\n\n{table}")


def _run_linear(arguments: argparse.Namespace) -> None:
    with _timing(arguments, [width for _, width in arguments.shape]) as (device, dtype, rotated):
        rate = read_rate(device, 2 * rotated)
        results = [
            result
            for shape in tqdm(arguments.shape, "Timing", unit=" shapes", disable=None, leave=False)
            for result in bench_linear(
                shape, arguments.tokens, arguments.format, dtype, device, rotated, rate
            )
        ]
    if arguments.json:
        _print_json(device, results, read_gb_per_s=rate / 1e9)
        return
    _print_table(device, f"read rate {rate / 1e9:.1f} GB/s", _linear_table(results))
    if not all(int4_takes(*shape) for shape in arguments.shape):
        print("\ntorch int4 is left out where rows are not a multiple of 16, or K of 128.")


def _run_moe(arguments: argparse.Namespace) -> None:
    shape = MoeShape(*(getattr(arguments, size) for size in MoeShape._fields))
    check_expert_count(shape.experts)
    if shape.top_k > shape.experts:
        raise ValueError(f"--top-k is {shape.top_k}, but there are only {shape.experts} experts")
    with _timing(arguments, [shape.hidden, shape.intermediate]) as (device, dtype, rotated):
        results = bench_moe(shape, arguments.tokens, arguments.format, dtype, device, rotated)
    if arguments.json:
        _print_json(device, results, **shape._asdict())
    else:
        sizes = ", ".join(f"{name} {size}" for name, size in shape._asdict().items())
        _print_table(device, sizes, _moe_table(results))
