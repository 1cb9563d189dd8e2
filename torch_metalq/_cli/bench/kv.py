"""`torch-metalq bench kv`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from tqdm.auto import tqdm

from ..._bench import read_rate
from ..._bench.kv import GATE, KvShape, bench_attention, bench_read
from .. import options
from .shared import add_timing_options, print_json, print_table, rows_of, timing
from .tables import Row, attention_table, read_table

DEFAULT_SHAPE = KvShape(heads=32, kv_heads=8, head_dim=128, key_bits=8, value_bits=4)
CPU_TOKENS = [1024, 8192, 32768]
GPU_TOKENS = [1024, 4096, 8192, 32768, 131072]


def add_parser(benchmarks: Any) -> None:
    kv = benchmarks.add_parser(
        "kv",
        help="the packed key-value cache beside torch's attention",
        description="Time a gather from 4-bit codes beside a float16 read, and a decoding step's "
        "attention over the packed cache beside torch's SDPA.",
    )
    kv.set_defaults(run=_run_kv)
    for size in ("heads", "kv_heads", "head_dim"):
        flag, default = f"--{size.replace('_', '-')}", getattr(DEFAULT_SHAPE, size)
        kv.add_argument(
            flag, type=options.positive_int, default=default, help="default: %(default)s"
        )
    kv.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        default=f"{DEFAULT_SHAPE.key_bits},{DEFAULT_SHAPE.value_bits}",
        metavar="KEYS,VALUES",
        help="4 or 8 for each, or one number for both (default: %(default)s)",
    )
    cpu, gpu = (" ".join(map(str, counts)) for counts in (CPU_TOKENS, GPU_TOKENS))
    kv.add_argument(
        "--tokens",
        type=options.number(int, "a whole number, 0 or more", lambda value: value >= 0),
        nargs="+",
        help=f"in the cache (default: {cpu} on the CPU, {gpu} on a GPU)",
    )
    add_timing_options(kv, dtype_of="the queries and of torch's cache", rotated="caches")


def describe(shape: KvShape, dtype: torch.dtype) -> str:
    return (
        f"One decoding step in {str(dtype).removeprefix('torch.')}, with {shape.heads} query and "
        f"{shape.kv_heads} key heads of {shape.head_dim}"
    )


def _gather_share(reads: Sequence[Row]) -> float:
    sequential, gather = reads
    return float(gather["values_per_s"] / sequential["values_per_s"])


def gate_verdict(reads: Sequence[Row]) -> str:
    share = _gather_share(reads)
    return (
        f"Gate {'passed' if share >= GATE else 'FAILED'}: the gather runs at {share:.1%} of the "
        f"sequential rate, and needs {GATE:.0%}."
    )


def _run_kv(arguments: argparse.Namespace) -> None:
    shape = KvShape(arguments.heads, arguments.kv_heads, arguments.head_dim, *arguments.kv_bits)
    with timing(arguments, widths=[]) as (device, dtype, rotated):
        counts = arguments.tokens or (CPU_TOKENS if device.type == "cpu" else GPU_TOKENS)
        rate = read_rate(device, 2 * rotated)
        reads = rows_of(bench_read(shape.head_dim, device, 2 * rotated, rate))
        results = [
            result
            for tokens in tqdm(counts, "Timing", unit=" lengths", disable=None, leave=False)
            for result in bench_attention(shape, tokens, dtype, device, rotated, rate)
        ]
    if arguments.json:
        share = _gather_share(reads)
        print_json(
            device,
            results,
            read_gb_per_s=rate / 1e9,
            shape=asdict(shape),
            reads=reads,
            gate={"gather_share": share, "needed": GATE, "passed": share >= GATE},
        )
        return
    print_table(device, f"read rate {rate / 1e9:.1f} GB/s", read_table(reads))
    print(f"\n{gate_verdict(reads)}")
    if results:
        print(f"\n{describe(shape, dtype)}\n\n{attention_table(rows_of(results))}")
    if 0 in counts:
        print("\nAn empty cache has nothing to attend to, so 0 tokens is not timed.")
