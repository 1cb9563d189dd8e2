"""`torch-metalq eval`. Results go to standard output, and progress to standard error."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._backends import backend, present_device
from .._formats.recipes import DEFAULT_RECIPE
from .._nn import quantize_model, read_imatrix
from .._nn.survey import parameter_bytes
from .._nn.windows import DEFAULT_WINDOW_TOKENS, token_windows
from .._text import format_bytes, format_table
from . import importance, options
from .notes import packing_notes
from .plot import check_plot_file, plot_kl_against_size
from .text_files import read_text

if TYPE_CHECKING:
    from .._hf import Reference


@dataclass(frozen=True)
class _Result:
    format: str
    bytes: int
    bits_per_weight: float
    perplexity: float
    mean_kl: float
    top1_agreement: float
    notes: Sequence[str] = ()


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="measure what each format costs a model in quality",
        description="Quantise a causal language model to each format, and compare its predictions "
        "on a text with the float model's.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--format",
        type=options.recipe_name,
        nargs="+",
        default=[DEFAULT_RECIPE],
        help=options.RECIPE_HELP,
    )
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="plain text")
    parser.add_argument(
        "--windows",
        type=options.positive_int,
        default=8,
        metavar="N",
        help="the most windows to score, from the start of the text (default: %(default)s)",
    )
    parser.add_argument(
        "--window-tokens",
        type=options.number(int, "a whole number above 1", lambda value: value > 1),
        metavar="N",
        help=f"default: {DEFAULT_WINDOW_TOKENS}, or the model's context if that is shorter",
    )
    options.add_device(parser)
    options.add_dtype(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw KL against size, as .png, .svg or .pdf"
    )
    importance.add_arguments(parser)


def _results(
    model: Any,
    reference: "Reference",
    formats: Sequence[str],
    by_name: Mapping[str, Tensor] | None,
) -> Iterator[_Result]:
    from .._hf import copy_sharing_weights

    weights = sum(parameter.numel() for parameter in model.parameters())

    def result(name: str, scored: Any, notes: Sequence[str]) -> _Result:
        size, score = parameter_bytes(scored), reference.score(scored, name)
        return _Result(name, size, 8 * size / weights, **asdict(score), notes=notes)

    yield result(str(model.dtype).removeprefix("torch."), model, ())
    for format in formats:
        packed = copy_sharing_weights(model)
        report = quantize_model(packed, format, importance=by_name, progress=True)
        yield result(format, packed, packing_notes(report))


def _as_table(facts: Mapping[str, Any], results: Sequence[_Result]) -> str:
    rows = [("format", "size", "bits/weight", "perplexity", "mean KL", "top-1", "")]
    rows += [
        (
            r.format,
            format_bytes(r.bytes),
            f"{r.bits_per_weight:.2f}",
            f"{r.perplexity:.2f}",
            f"{r.mean_kl:.4f}",
            f"{r.top1_agreement:.1%}",
            "; ".join(r.notes),
        )
        for r in results
    ]
    heading = "{model} on {device}, {windows} x {window_tokens} tokens of {text}".format(**facts)
    if facts["importance"]:
        heading += f", importance from {facts['importance']}"
    return f"{heading}\n{format_table(rows, '<>>>>><')}"


def _as_json(facts: Mapping[str, Any], results: Sequence[_Result]) -> str:
    def plain(value: Any) -> Any:
        # JSON has no NaN and no infinity.
        return None if isinstance(value, float) and not math.isfinite(value) else value

    exact, *packed = ({k: plain(v) for k, v in asdict(result).items()} for result in results)
    return json.dumps({**facts, "float": exact, "results": packed}, indent=2)


def _run(arguments: argparse.Namespace) -> None:
    plot = arguments.plot and arguments.plot.expanduser()
    if plot:
        check_plot_file(plot)
    device = present_device(arguments.device)
    tokens = arguments.windows * (arguments.window_tokens or DEFAULT_WINDOW_TOKENS)
    text = read_text(arguments.text, tokens)
    source = importance.from_arguments(arguments)
    if arguments.calibrate and arguments.calibrate.resolve() == arguments.text.resolve():
        warnings.warn("calibrating on the text that is scored flatters the results", stacklevel=1)

    print(f"Loading {arguments.model}", file=sys.stderr, flush=True)
    from .._hf import Reference, load_float

    model, tokenizer = load_float(arguments.model, device, arguments.dtype)
    with importance.naming_file(arguments.text):
        windows = token_windows(model, tokenizer, text, arguments.windows, arguments.window_tokens)
    if isinstance(source, Path):
        by_name: Mapping[str, Tensor] | None = read_imatrix(source, model)
    else:
        by_name = source(model, tokenizer) if source else None
    reference = Reference(model, windows, progress=True)
    results = list(_results(model, reference, list(dict.fromkeys(arguments.format)), by_name))

    facts = {
        "model": arguments.model,
        "device": str(device),
        "backend": backend(device),
        "text": str(arguments.text),
        "windows": windows.shape[0],
        "window_tokens": windows.shape[1],
        "importance": source and str(arguments.calibrate or arguments.imatrix),
    }
    print((_as_json if arguments.json else _as_table)(facts, results), flush=True)
    if plot:
        points = {result.format: (result.bytes, result.mean_kl) for result in results[1:]}
        plot_kl_against_size(plot, arguments.model, points)
