"""`torch-metalq eval`."""

import argparse
import json
import math
import warnings
from pathlib import Path
from typing import Any

from .. import backend, read_imatrix
from .._base.files import check_not_an_input
from .._base.text import note
from .._device import present_device
from .._formats.recipes import DEFAULT_RECIPE
from .._measure.plots import check_plot_file, plot_kl_against_size
from .._measure.tables import Row, quality_table
from .._quantize.calibration import DEFAULT_WINDOW_TOKENS, naming_text, token_windows
from .._quantize.survey import is_quantised
from . import options
from .text_files import read_text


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
    parser.add_argument("--format", type=options.recipe_name, nargs="+", help=options.RECIPE_HELP)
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
    options.add_adapter(parser, "to score every model with")
    options.add_device(parser)
    options.add_dtype(parser)
    options.add_json(parser)
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw KL against size, as .png, .svg or .pdf"
    )
    options.add_importance(parser)


def _as_table(report: Row) -> str:
    heading = "{model} on {device}, {windows} x {window_tokens} tokens of {text}".format(**report)
    if report["importance"]:
        how = "calibrated on" if report.get("error_feedback") else "importance from"
        heading += f", {how} {report['importance']}"
    if report.get("adapter"):
        heading += f", with the adapter {report['adapter']}"
    return f"{heading}\n{quality_table(report)}"


def _as_json(report: Row) -> str:
    def plain(row: Row) -> Row:
        # JSON has no NaN and no infinity.
        unfit = (k for k, v in row.items() if isinstance(v, float) and not math.isfinite(v))
        return row | dict.fromkeys(unfit)

    exact, results = report["float"], list(map(plain, report["results"]))
    return json.dumps(report | {"float": exact and plain(exact), "results": results}, indent=2)


def _run(arguments: argparse.Namespace) -> None:
    plot = arguments.plot and arguments.plot.expanduser()
    if plot:
        check_plot_file(plot)
    device = present_device(arguments.device)
    tokens = arguments.windows * (arguments.window_tokens or DEFAULT_WINDOW_TOKENS)
    text = read_text(arguments.text, tokens)
    weighing = options.read_importance(arguments)
    source = arguments.calibrate or arguments.imatrix
    if arguments.calibrate and arguments.calibrate.resolve() == arguments.text.resolve():
        warnings.warn("calibrating on the text that is scored flatters the results", stacklevel=1)

    note(f"Loading {arguments.model}")
    from .._hf.adapters import model_and_adapter
    from .._hf.cache import QuantKVCache
    from .._hf.loading import activation_dtype, as_float
    from .._hf.source import Source
    from .._measure.quality import score_formats, score_stored

    name, adapter = model_and_adapter(arguments.model, arguments.adapter)
    if plot:
        models = map(Source.named, filter(None, (name, arguments.reference)))
        files = [file for each in models for file in each.gguf_files()]
        check_not_an_input(plot, [*files, arguments.text, arguments.calibrate, arguments.imatrix])
    dtype = activation_dtype(device, arguments.dtype)
    model, tokenizer = Source.named(name).load(device, dtype)
    tokenizer = adapter.tokenizer(tokenizer) if adapter else tokenizer
    if arguments.kv_bits:
        # Refuses a model that it cannot serve, before the long work.
        QuantKVCache(model)
    with naming_text(arguments.text):
        windows = token_windows(model, tokenizer, text, arguments.windows, arguments.window_tokens)
    if is_quantised(model) and not arguments.format and not source:
        if plot and arguments.reference is None:
            raise ValueError("--plot draws KL, which for a packed model needs --reference")
        scores = score_stored(
            arguments.model,
            model,
            tokenizer,
            windows,
            arguments.reference,
            arguments.kv_bits,
            adapter,
        )
    else:
        model = as_float(model, arguments.model)
        if arguments.reference:
            raise ValueError(f"{arguments.model} is in float, so it is its own reference")
        by_name = read_imatrix(arguments.imatrix, model) if arguments.imatrix else None
        calibration = weighing.windows_for(model, tokenizer)
        default = [] if arguments.kv_bits and not source else [DEFAULT_RECIPE]
        formats = list(dict.fromkeys(arguments.format or default))
        scores = score_formats(
            model, windows, formats, by_name, arguments.kv_bits, adapter, calibration
        )

    report = {
        "model": arguments.model,
        "device": str(device),
        "backend": backend(device),
        "text": str(arguments.text),
        "windows": windows.shape[0],
        "window_tokens": windows.shape[1],
        "importance": source and str(source),
        "error_feedback": bool(arguments.calibrate),
        **({"adapter": adapter.name} if adapter else {}),
        **scores,
    }
    print((_as_json if arguments.json else _as_table)(report), flush=True)
    if plot:
        plot_kl_against_size(report, plot)
