"""`torch-metalq eval`. Results go to standard output, and progress to standard error."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._backends import backend, present_device
from .._base.text import format_bytes, format_table
from .._formats.recipes import DEFAULT_RECIPE
from .._quantize import quantize_model, read_imatrix
from .._quantize.calibration import DEFAULT_WINDOW_TOKENS, token_windows
from .._quantize.survey import count_weights, parameter_bytes
from . import importance, options
from .notes import packing_notes
from .plot import check_plot_file, plot_kl_against_size
from .text_files import read_text

if TYPE_CHECKING:
    from .._hf.evaluation import KvBits, Reference


@dataclass(frozen=True)
class _Result:
    format: str
    bytes: int
    bits_per_weight: float
    perplexity: float
    # None with no float model to compare with.
    mean_kl: float | None
    top1_agreement: float | None
    notes: Sequence[str] = ()
    kv_bits: "KvBits" = None

    @property
    def label(self) -> str:
        return _label(self.format, self.kv_bits)


def _label(format: str, kv_bits: "KvBits") -> str:
    return format if kv_bits is None else f"{format}, KV {kv_bits[0]},{kv_bits[1]}"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="measure what each format costs a model in quality",
        description="Quantise a causal language model to each format, and compare its predictions "
        "on a text with the float model's.",
    )
    parser.set_defaults(run=_run)
    options.add_model(parser)
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="the float model to compare an already packed one with; without it, there is only "
        "perplexity",
    )
    parser.add_argument(
        "--format",
        type=options.recipe_name,
        nargs="+",
        help=options.RECIPE_HELP,
    )
    parser.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        nargs="+",
        default=[],
        metavar="K,V",
        help="also score each model through a packed key-value cache of these widths, such as "
        "8,4; without --format, the weights stay as they are",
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


def _scores(
    name: str,
    model: Any,
    reference: "Reference",
    caches: Sequence["KvBits"],
    notes: Sequence[str] = (),
) -> Iterator[_Result]:
    """With float attention, and then through each packed cache."""
    size = parameter_bytes(model)
    for kv_bits in dict.fromkeys([None, *caches]):
        score = asdict(reference.score(model, _label(name, kv_bits), kv_bits))
        bits = 8 * size / count_weights(model)
        yield _Result(name, size, bits, **score, notes=() if kv_bits else notes, kv_bits=kv_bits)


def _results(
    model: Any,
    reference: "Reference",
    formats: Sequence[str],
    by_name: Mapping[str, Tensor] | None,
    caches: Sequence["KvBits"],
) -> Iterator[_Result]:
    from .._hf.evaluation import copy_sharing_weights

    yield from _scores(str(model.dtype).removeprefix("torch."), model, reference, caches)
    for format in formats:
        packed = copy_sharing_weights(model)
        report = quantize_model(packed, format, importance=by_name, progress=True)
        yield from _scores(format, packed, reference, caches, packing_notes(report))


def _as_table(facts: Mapping[str, Any], results: Sequence[_Result]) -> str:
    rows = [("format", "size", "bits/weight", "perplexity", "mean KL", "top-1", "")]
    rows += [
        (
            r.label,
            format_bytes(r.bytes),
            f"{r.bits_per_weight:.2f}",
            f"{r.perplexity:.2f}",
            "-" if r.mean_kl is None else f"{r.mean_kl:.4f}",
            "-" if r.top1_agreement is None else f"{r.top1_agreement:.1%}",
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

    rows = [{k: plain(v) for k, v in asdict(result).items()} for result in results]
    exact = None if results[0].mean_kl is None else rows.pop(0)
    return json.dumps({**facts, "float": exact, "results": rows}, indent=2)


def _results_as_stored(
    arguments: argparse.Namespace, packed: Any, tokenizer: Any, windows: Tensor
) -> list[_Result]:
    from .._hf.evaluation import Reference
    from .._hf.loading import Source, as_float

    name, caches = Path(arguments.model).name, arguments.kv_bits
    if arguments.reference is None:
        if arguments.plot:
            raise ValueError("--plot draws KL, which for a packed model needs --reference")
        alone = _scores(name, packed, Reference(packed, windows, progress=True), caches)
        return [replace(result, mean_kl=None, top1_agreement=None) for result in alone]
    model, own_tokenizer = Source.named(arguments.reference).load(packed.device, packed.dtype)
    shapes = {each.get_output_embeddings().weight.shape for each in (model, packed)}
    tokens = windows.unique().tolist()
    if len(shapes) > 1 or len({t.decode(tokens) for t in (tokenizer, own_tokenizer)}) > 1:
        raise ValueError(f"{arguments.model} was not made from {arguments.reference}")
    model = as_float(model, arguments.reference)
    reference = Reference(model, windows, progress=True)
    return [
        *_results(model, reference, (), None, caches),
        *_scores(name, packed, reference, caches),
    ]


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
    from .._hf.cache import QuantKVCache
    from .._hf.evaluation import Reference
    from .._hf.loading import Source, activation_dtype, as_float, is_quantised

    dtype = activation_dtype(device, arguments.dtype)
    model, tokenizer = Source.named(arguments.model).load(device, dtype)
    if arguments.kv_bits:
        # Refuses a model that it cannot serve, before the long work.
        QuantKVCache(model)
    with importance.naming_file(arguments.text):
        windows = token_windows(model, tokenizer, text, arguments.windows, arguments.window_tokens)
    if is_quantised(model) and not arguments.format and not source:
        results = _results_as_stored(arguments, model, tokenizer, windows)
    else:
        model = as_float(model, arguments.model)
        if arguments.reference:
            raise ValueError(f"{arguments.model} is in float, so it is its own reference")
        if isinstance(source, Path):
            by_name: Mapping[str, Tensor] | None = read_imatrix(source, model)
        else:
            by_name = source(model, tokenizer) if source else None
        default = [] if arguments.kv_bits and not source else [DEFAULT_RECIPE]
        formats = list(dict.fromkeys(arguments.format or default))
        reference = Reference(model, windows, progress=True)
        results = list(_results(model, reference, formats, by_name, arguments.kv_bits))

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
        points = {result.label: (result.bytes, result.mean_kl or 0.0) for result in results[1:]}
        plot_kl_against_size(plot, arguments.model, points)
