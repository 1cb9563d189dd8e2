"""The flags and the output that the benchmarks share."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from ..._backends import backend, device_name, present_device
from ..._formats import FORMATS
from .. import options
from .tables import Row, Table


def add_kernel_options(parser: Any, tokens: list[int], formats: list[str]) -> None:
    for flag, kind, default in (
        ("--tokens", options.positive_int, tokens),
        ("--format", options.format_name, formats),
    ):
        shown = " ".join(map(str, default))
        parser.add_argument(flag, type=kind, nargs="+", default=default, help=f"default: {shown}")
    add_timing_options(parser, dtype_of="our activations", rotated="weights")


def add_timing_options(parser: Any, dtype_of: str, rotated: str) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--dtype",
        type=options.float_dtype,
        help=f"of {dtype_of} (default: float32 on the CPU, float16 on a GPU)",
    )
    add_rotation(parser, rotated)
    add_json(parser)


def add_rotation(parser: Any, rotated: str) -> None:
    parser.add_argument(
        "--rotate-mb",
        type=options.positive_int,
        default=500,
        help=f"megabytes of {rotated} to cycle through (default: %(default)s)",
    )


def add_json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def note(*texts: str) -> None:
    print(*texts, sep="; ", file=sys.stderr, flush=True)


@contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    # CUDA graphs capture on the current device.
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield


@contextmanager
def timing(
    arguments: argparse.Namespace, widths: Sequence[int]
) -> Iterator[tuple[torch.device, torch.dtype, int]]:
    """Gives the device, the activations' dtype, and the bytes to rotate through."""
    device = present_device(arguments.device)
    for width in widths:
        for format in arguments.format:
            FORMATS[format].row_bytes(width)
    dtype = arguments.dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    with measuring(device):
        yield device, dtype, arguments.rotate_mb * 10**6


def rows_of(results: Sequence[Any]) -> list[Row]:
    return list(map(asdict, results))


def print_json(device: torch.device, results: Sequence[Any], **facts: object) -> None:
    machine = {
        "device": device_name(device),
        "backend": backend(device),
        "torch": torch.__version__,
    }
    print(json.dumps({**machine, **facts, "results": rows_of(results)}, indent=2))


def print_table(device: torch.device, facts: str, table: Table) -> None:
    print(f"{device_name(device)}; backend {backend(device)}; torch {torch.__version__}")
    print(f"{facts}\n\n{table}")
