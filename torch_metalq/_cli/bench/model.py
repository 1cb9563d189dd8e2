"""`torch-metalq bench model`. Results go to standard output, and progress to standard error."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from ..._backends import present_device
from ..._base.text import format_bytes
from ..._bench.model import CONTENDERS, SHAPES, ModelResult, Subject, Workload, absence, bench_model
from .. import options
from .shared import add_json, note, print_json, print_table, rows_of
from .tables import Row, Table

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
    add_model_options(parser, required=True)
    add_json(parser)


def add_model_options(parser: Any, required: bool) -> None:
    subject = parser.add_mutually_exclusive_group(required=required)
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
            note(f"{name} is left out: {reason}.")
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


def model_table(saved: Sequence[Row]) -> Table:
    results = [ModelResult(**{f.name: row[f.name] for f in fields(ModelResult)}) for row in saved]
    rows = [_cells(result, results) for result in results]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [[row[name] or "-" for name in header] for row in rows]
    return Table([header, *lines], "<<".ljust(len(header), ">"))


class Contest(NamedTuple):
    subject: Subject
    formats: list[str | None]
    contenders: list[str]
    workload: Workload

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Contest":
        if arguments.layers and not arguments.shape:
            raise ValueError("--layers cuts a --shape short, and cannot change a real model")
        if (budget := arguments.expert_budget) and (arguments.shape or arguments.format):
            raise ValueError(
                "--expert-budget streams from a packed model's file, so it cannot go with "
                "--shape or --format"
            )
        device = present_device(arguments.device)
        dtype = arguments.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        name = arguments.shape or arguments.model
        subject = Subject(name, bool(arguments.shape), device, dtype, arguments.layers, budget)
        workload = Workload(*(getattr(arguments, size) for size in Workload._fields))
        contenders = _contenders(arguments.contenders, device, budget is not None)
        formats = list(dict.fromkeys(arguments.format or [None]))
        return cls(subject, formats, contenders, workload)

    def run(self) -> tuple[list[ModelResult], list[Exception]]:
        device = self.subject.device
        # CUDA graphs capture on the current device.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            results, failures = bench_model(*self, note)
        if not results and not failures:
            failures.append(ValueError("no contender could take part"))
        return results, failures

    @property
    def activations(self) -> str:
        return str(self.subject.dtype).removeprefix("torch.")

    def describe(self) -> str:
        subject, workload = self.subject, self.workload
        depth = f", {subject.layers} layers" if subject.layers else ""
        return (
            f"{subject.name}{', random weights' if subject.is_shape else ''}{depth}; "
            f"{self.activations}; {workload.prompt_tokens} + {workload.new_tokens} tokens; "
            f"medians of {workload.rounds} rounds"
        )


def _run(arguments: argparse.Namespace) -> None:
    contest = Contest.of(arguments)
    subject, (results, failures) = contest.subject, contest.run()
    if arguments.json:
        facts = {
            "model": subject.name,
            "random_weights": subject.is_shape,
            "layers": subject.layers,
        }
        facts |= {"expert_budget": arguments.expert_budget, "dtype": contest.activations}
        print_json(subject.device, results, **facts, **contest.workload._asdict())
    elif results:
        print_table(subject.device, contest.describe(), model_table(rows_of(results)))
    if failures:
        raise failures[0]
