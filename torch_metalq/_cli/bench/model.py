"""`torch-metalq bench model`. Results go to standard output, and progress to standard error."""

import argparse
import sys
from typing import Any

import torch

from ..._backends import present_device
from ..._bench.model import CONTENDERS, SHAPES, ModelResult, Subject, Workload, absence, bench_model
from ..._text import format_bytes, format_table
from .. import options
from .shared import print_json, print_table

_STREAMING_CONTENDERS = ("eager", "fused", "compiled")
_WORKLOAD_HELP = {
    "prompt_tokens": "the length of the prompt",
    "new_tokens": "the tokens that decoding is timed over",
    "rounds": "the turns that each contender takes",
}


def add_parser(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "model",
        help="a whole model beside the float one, llama.cpp and mlx-lm",
        description="Time a model's prefill and greedy decoding. The contenders take turns.",
    )
    parser.set_defaults(run=_run)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", help=options.MODEL_HELP)
    subject.add_argument(
        "--shape", type=str.lower, choices=SHAPES, help="random weights, with no download"
    )
    parser.add_argument("--layers", type=options.positive_int, help="give --shape this many")
    parser.add_argument("--format", type=options.recipe_name, nargs="+", help=options.RECIPE_HELP)
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help=f"of {', '.join(CONTENDERS)} (default: all that are installed)",
    )
    for name, default in Workload(256, 64, 5)._asdict().items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=options.positive_int,
            default=default,
            help=f"{_WORKLOAD_HELP[name]} (default: {default})",
        )
    options.add_device(parser)
    options.add_expert_budget(parser)
    parser.add_argument(
        "--dtype",
        type=options.float_dtype,
        help="of activations and the float model (default: float32 on the CPU, bfloat16 on a GPU)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _contenders(asked: list[str] | None, device: torch.device, streams: bool) -> list[str]:
    present = []
    for name in dict.fromkeys(asked or CONTENDERS):
        cannot_stream = streams and name not in _STREAMING_CONTENDERS
        reason = "it cannot keep to an expert budget" if cannot_stream else absence(name, device)
        if reason is None:
            present.append(name)
        elif asked:
            raise ValueError(f"{name} cannot take part: {reason}")
        else:
            _note(f"{name} is left out: {reason}.")
    return present


def _speedups(result: ModelResult, results: list[ModelResult]) -> dict[str, float | None]:
    """Of decoding: over the float model under the same settings, and llama.cpp on these weights."""
    twin = "float-compiled" if result.contender.endswith("compiled") else "float"
    rivals = {
        "float": [r for r in results if r.contender == twin],
        "llama.cpp": [
            r for r in results if (r.contender, r.weights) == ("llama.cpp", result.weights)
        ],
    }
    return {
        name: result.decode_tokens_per_s / found[0].decode_tokens_per_s if found else None
        for name, found in rivals.items()
    }


def _cells(result: ModelResult, results: list[ModelResult]) -> dict[str, str | None]:
    launches, peak = result.launches_per_token, result.peak_bytes
    return {
        "contender": result.contender,
        "weights": result.weights,
        "prefill/s": f"{result.prefill_tokens_per_s:.1f}",
        "decode/s": f"{result.decode_tokens_per_s:.1f}",
        **{
            f"vs {name}": None if ratio is None else f"{ratio:.2f}x"
            for name, ratio in _speedups(result, results).items()
        },
        "GB/s": f"{result.gb_per_s:.1f}",
        "launches": None if launches is None else f"{launches:.0f}",
        "peak memory": None if peak is None else format_bytes(peak),
        "hit rate": None if result.hit_rate is None else f"{result.hit_rate:.1%}",
        "read": None if result.bytes_read is None else format_bytes(result.bytes_read),
        "warm-up": f"{result.warm_up_seconds:.1f} s",
    }


def _table(results: list[ModelResult]) -> str:
    rows = [_cells(result, results) for result in results]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [[row[name] or "-" for name in header] for row in rows]
    return format_table([header, *lines], "<<".ljust(len(header), ">"))


def _run(arguments: argparse.Namespace) -> None:
    if arguments.layers and not arguments.shape:
        raise ValueError("--layers cuts a --shape short, and cannot change a real model")
    if (budget := arguments.expert_budget) and (arguments.shape or arguments.format):
        raise ValueError(
            "--expert-budget streams from a packed model's file, so it cannot go with --shape or "
            "--format"
        )
    device = present_device(arguments.device)
    dtype = arguments.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    name = arguments.shape or arguments.model
    subject = Subject(name, bool(arguments.shape), device, dtype, arguments.layers, budget)
    workload = Workload(*(getattr(arguments, size) for size in Workload._fields))
    contenders = _contenders(arguments.contenders, device, budget is not None)
    formats = list(dict.fromkeys(arguments.format or [None]))
    # CUDA graphs capture on the current device.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        results, failures = bench_model(subject, formats, contenders, workload, _note)

    activations = str(dtype).removeprefix("torch.")
    if arguments.json:
        facts = {"model": name, "random_weights": subject.is_shape, "layers": subject.layers}
        facts["expert_budget"] = budget
        print_json(device, results, **facts, dtype=activations, **workload._asdict())
    elif results:
        depth = f", {subject.layers} layers" if subject.layers else ""
        print_table(
            device,
            f"{name}{', random weights' if subject.is_shape else ''}{depth}; {activations}; "
            f"{workload.prompt_tokens} + {workload.new_tokens} tokens; "
            f"medians of {workload.rounds} rounds",
            _table(results),
        )
    if failures:
        raise failures[0]
    if not results:
        raise ValueError("no contender could take part")
