"""`torch-metalq bench kv`."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tqdm.auto import tqdm

from ..._bench import read_rate
from ..._bench.kv import GATE, AttentionResult, KvShape, ReadResult, bench_attention, bench_read
from ..._text import format_bytes, format_table
from .. import options
from .shared import add_timing_options, print_json, print_table, timing

_CPU_TOKENS = [1024, 8192, 32768]
_GPU_TOKENS = [1024, 4096, 8192, 32768, 131072]


def add_parser(benchmarks: Any) -> None:
    kv = benchmarks.add_parser(
        "kv",
        help="the packed key-value cache beside torch's attention",
        description="Time a gather from 4-bit codes beside a float16 read, and a decoding step's "
        "attention over the packed cache beside torch's SDPA.",
    )
    kv.set_defaults(run=_run_kv)
    for flag, default in (("--heads", 32), ("--kv-heads", 8), ("--head-dim", 128)):
        kv.add_argument(
            flag, type=options.positive_int, default=default, help="default: %(default)s"
        )
    kv.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        default="8,4",
        metavar="KEYS,VALUES",
        help="4 or 8 for each, or one number for both (default: %(default)s)",
    )
    cpu, gpu = (" ".join(map(str, counts)) for counts in (_CPU_TOKENS, _GPU_TOKENS))
    kv.add_argument(
        "--tokens",
        type=options.number(int, "a whole number, 0 or more", lambda value: value >= 0),
        nargs="+",
        help=f"in the cache (default: {cpu} on the CPU, {gpu} on a GPU)",
    )
    add_timing_options(kv, dtype_of="the queries and of torch's cache", rotated="caches")


def _read_table(results: Sequence[ReadResult]) -> str:
    lines = [
        (
            result.kernel,
            f"{result.values_per_s / 1e9:.1f}",
            f"{result.gb_per_s:.1f}",
            f"{result.share_of_read_rate:.0%}",
        )
        for result in results
    ]
    return format_table([("read", "G values/s", "GB/s", "of read rate"), *lines], "<>>>")


def _attention_table(results: Sequence[AttentionResult]) -> str:
    header = ("tokens", "kernel", "cache", "us", "GB/s", "of read rate", "vs best SDPA")
    lines = [
        (
            str(result.tokens),
            result.kernel,
            format_bytes(result.cache_bytes),
            f"{result.microseconds:.1f}",
            f"{result.gb_per_s:.1f}",
            f"{result.share_of_read_rate:.0%}",
            f"{result.speedup_over_sdpa:.2f}x",
        )
        for result in results
    ]
    return format_table([header, *lines], "><>>>>>")


def _run_kv(arguments: argparse.Namespace) -> None:
    shape = KvShape(arguments.heads, arguments.kv_heads, arguments.head_dim, *arguments.kv_bits)
    with timing(arguments, widths=[]) as (device, dtype, rotated):
        counts = arguments.tokens or (_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS)
        rate = read_rate(device, 2 * rotated)
        sequential, gather = reads = bench_read(shape.head_dim, device, 2 * rotated, rate)
        results = [
            result
            for tokens in tqdm(counts, "Timing", unit=" lengths", disable=None, leave=False)
            for result in bench_attention(shape, tokens, dtype, device, rotated, rate)
        ]
    share = gather.values_per_s / sequential.values_per_s
    passed = share >= GATE
    if arguments.json:
        print_json(
            device,
            results,
            read_gb_per_s=rate / 1e9,
            shape=asdict(shape),
            reads=list(map(asdict, reads)),
            gate={"gather_share": share, "needed": GATE, "passed": passed},
        )
        return
    print_table(device, f"read rate {rate / 1e9:.1f} GB/s", _read_table(reads))
    print(
        f"\nGate {'passed' if passed else 'FAILED'}: the gather runs at {share:.1%} of the "
        f"sequential rate, and needs {GATE:.0%}."
    )
    if results:
        print(
            f"\nOne decoding step in {results[0].dtype}, with {shape.heads} query and "
            f"{shape.kv_heads} key heads of {shape.head_dim}\n\n{_attention_table(results)}"
        )
    if 0 in counts:
        print("\nAn empty cache has nothing to attend to, so 0 tokens is not timed.")
