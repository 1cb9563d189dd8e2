"""`torch-metalq bench`."""

import argparse
import json
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from .._base.text import dtype_name
from .._device import device_for, present_device
from .._formats import FORMATS
from .._measure import kernels, suite, tables
from .._measure import report as reports
from .._measure.kernels import KvShape, MoeShape, Setup
from .._measure.model import CONTENDERS, Contest, Workload, present_contenders
from .._measure.plots import PICTURE_NAMES, draw_pictures, require_matplotlib
from .._measure.subject import SHAPES, Subject, usual_dtype
from .._measure.tables import Row, Table
from .._measure.timing import measuring
from .._ops.experts import check_expert_count
from . import options

ROTATED_MB = 500
_WORKLOAD_HELP = {
    "prompt_tokens": "the length of the prompt",
    "new_tokens": "the tokens that decoding is timed over",
    "rounds": "the turns that each contender takes",
}


def add_parser(commands: Any) -> None:
    bench = commands.add_parser("bench", help="time kernels and models on this machine")
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for add in (_add_linear, _add_moe, _add_kv, _add_model, _add_all):
        add(benchmarks)


def _spaced(values: Sequence[object]) -> str:
    return " ".join(map(str, values))


def _add_cases(parser: Any, tokens: list[int], formats: list[str]) -> None:
    for flag, kind, default in (
        ("--tokens", options.positive_int, tokens),
        ("--format", options.format_name, formats),
    ):
        help = f"default: {_spaced(default)}"
        parser.add_argument(flag, type=kind, nargs="+", default=default, help=help)
    _add_setup(parser, dtype_of="our activations", rotated="weights")


def _add_setup(parser: Any, dtype_of: str, rotated: str) -> None:
    options.add_device(parser)
    help = f"of {dtype_of} (default: float32 on the CPU, float16 on a GPU)"
    parser.add_argument("--dtype", type=options.float_dtype, help=help)
    _add_rotation(parser, rotated)
    options.add_json(parser)


def _add_rotation(parser: Any, rotated: str) -> None:
    options.add_count(parser, "rotate_mb", ROTATED_MB, f"megabytes of {rotated} to cycle through")


@contextmanager
def _setup(arguments: argparse.Namespace, widths: Sequence[int]) -> Iterator[Setup]:
    device = present_device(arguments.device)
    for width in widths:
        for format in arguments.format:
            FORMATS[format].row_bytes(width)
    dtype = arguments.dtype or (torch.float16 if device_for(device).is_gpu else torch.float32)
    with measuring(device):
        yield Setup(device, [dtype], arguments.rotate_mb * 10**6)


def _print_json(device: torch.device, results: list[Row], **facts: object) -> None:
    machine = {**reports.machine_facts(device), "torch": torch.__version__}
    print(json.dumps({**machine, **facts, "results": results}, indent=2))


def _print_table(device: torch.device, facts: str, table: Table) -> None:
    machine = "{device}; backend {backend}".format(**reports.machine_facts(device))
    print(f"{machine}; torch {torch.__version__}\n{facts}\n\n{table}")


def _matrix_shape(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower()):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected ROWSxK, such as 14336x4096, got {text!r}")


def _add_linear(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "linear",
        help="our linear beside torch's bfloat16 and int4 ones",
        description="Time our linear beside torch's, with the weights rotated past the cache.",
    )
    parser.set_defaults(run=_run_linear)
    parser.add_argument(
        "--shape",
        type=_matrix_shape,
        nargs="+",
        default=[(14336, 4096), (4096, 14336)],
        metavar="ROWSxK",
        help="default: 14336x4096 4096x14336",
    )
    _add_cases(parser, tokens=[1], formats=["q4_0", "q8_0", "bf16"])


def _run_linear(arguments: argparse.Namespace) -> None:
    with _setup(arguments, [width for _, width in arguments.shape]) as setup:
        rate, rows = setup.read_rate / 1e9, []
        for shape in tqdm(arguments.shape, "Timing", unit=" shapes", disable=None, leave=False):
            rows += kernels.bench_linear(setup, shape, arguments.tokens, arguments.format)
    if arguments.json:
        _print_json(setup.device, rows, read_gb_per_s=rate)
        return
    _print_table(setup.device, f"read rate {rate:.1f} GB/s", tables.linear_table(rows))
    if not all(kernels.int4_takes(*shape) for shape in arguments.shape):
        print("\ntorch int4 is left out where rows are not a multiple of 16, or K of 128.")


def _add_moe(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "moe",
        help="QuantMoE beside transformers' experts and torch._grouped_mm",
        description="Time a whole layer of experts, routing included, on random routings.",
    )
    parser.set_defaults(run=_run_moe)
    for size, default in MoeShape()._asdict().items():
        options.add_count(parser, size, default)
    _add_cases(parser, tokens=[1, 64, 512], formats=["q4_0"])


def _run_moe(arguments: argparse.Namespace) -> None:
    shape = MoeShape(*(getattr(arguments, size) for size in MoeShape._fields))
    check_expert_count(shape.experts)
    if shape.top_k > shape.experts:
        raise ValueError(f"--top-k is {shape.top_k}, but there are only {shape.experts} experts")
    with _setup(arguments, [shape.hidden, shape.intermediate]) as setup:
        rows = kernels.bench_moe(setup, shape, arguments.tokens, arguments.format)
    if arguments.json:
        _print_json(setup.device, rows, **shape._asdict())
    else:
        _print_table(setup.device, shape.describe(), tables.moe_table(rows))


def _add_kv(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "kv",
        help="the packed key-value cache beside torch's attention",
        description="Time a gather from 4-bit codes beside a float16 read, and a decoding step's "
        "attention over the packed cache beside torch's SDPA.",
    )
    parser.set_defaults(run=_run_kv)
    for size in ("heads", "kv_heads", "head_dim"):
        options.add_count(parser, size, getattr(KvShape, size))
    parser.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        default=f"{KvShape.key_bits},{KvShape.value_bits}",
        metavar="KEYS,VALUES",
        help="4 or 8 for each, or one number for both (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=options.number(int, "a whole number, 0 or more", lambda value: value >= 0),
        nargs="+",
        help=f"in the cache (default: {_spaced(suite.CPU.kv_tokens)} on the CPU, "
        f"{_spaced(suite.GPU.kv_tokens)} on a GPU)",
    )
    _add_setup(parser, dtype_of="the queries and of torch's cache", rotated="caches")


def _run_kv(arguments: argparse.Namespace) -> None:
    shape = KvShape(arguments.heads, arguments.kv_heads, arguments.head_dim, *arguments.kv_bits)
    with _setup(arguments, widths=[]) as setup:
        counts = arguments.tokens or suite.sizes_for(setup.device).kv_tokens
        rate, reads, rows = setup.read_rate / 1e9, kernels.bench_read(setup, shape.head_dim), []
        for tokens in tqdm(counts, "Timing", unit=" lengths", disable=None, leave=False):
            rows += kernels.bench_attention(setup, shape, tokens) if tokens else []
    if arguments.json:
        facts = {"shape": asdict(shape), "reads": reads, "gate": tables.gather_gate(reads)}
        _print_json(setup.device, rows, read_gb_per_s=rate, **facts)
        return
    _print_table(setup.device, f"read rate {rate:.1f} GB/s", tables.read_table(reads))
    print(f"\n{tables.describe_gate(reads)}")
    if rows:
        print(f"\n{shape.describe(setup.dtypes[0])}\n\n{tables.attention_table(rows)}")
    if 0 in counts:
        print("\nAn empty cache has nothing to attend to, so 0 tokens is not timed.")


def add_subject(parser: Any, required: bool = False, usual_shape: str | None = None) -> None:
    subject = parser.add_mutually_exclusive_group(required=required)
    subject.add_argument("model", nargs="?", help=options.MODEL_HELP)
    default = f" (default: {usual_shape})" if usual_shape else ""
    help = f"random weights, with no download{default}"
    subject.add_argument("--shape", type=str.lower, choices=SHAPES, help=help)


def _add_contest(parser: Any, required: bool) -> None:
    add_subject(parser, required)
    parser.add_argument("--layers", type=options.positive_int, help="give --shape this many")
    parser.add_argument("--format", type=options.recipe_name, nargs="+", help=options.RECIPE_HELP)
    help = f"of {', '.join(CONTENDERS)} (default: all that are installed, but the compiled ones)"
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=help)
    for name, default in Workload()._asdict().items():
        options.add_count(parser, name, default, _WORKLOAD_HELP[name])
    options.add_device(parser)
    options.add_expert_budget(parser)
    help = "of activations and the float model (default: float32 on the CPU, bfloat16 on a GPU)"
    parser.add_argument("--dtype", type=options.float_dtype, help=help)


def _contest(arguments: argparse.Namespace) -> Contest:
    if arguments.layers and not arguments.shape:
        raise ValueError("--layers cuts a --shape short, and cannot change a real model")
    if (budget := arguments.expert_budget) and (arguments.shape or arguments.format):
        raise ValueError(
            "--expert-budget streams from a packed model's file, so it cannot go with "
            "--shape or --format"
        )
    device = present_device(arguments.device)
    dtype = arguments.dtype or usual_dtype(device)
    name = arguments.shape or arguments.model
    subject = Subject(name, bool(arguments.shape), device, dtype, arguments.layers, budget)
    formats = list(dict.fromkeys(arguments.format or [None]))
    workload = Workload(*(getattr(arguments, size) for size in Workload._fields))
    return Contest(subject, formats, present_contenders(arguments.contenders, subject), workload)


def _add_model(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "model",
        help="a whole model beside the float one, llama.cpp and mlx-lm",
        description="Time a model's prefill and greedy decoding. The contenders take turns.",
    )
    parser.set_defaults(run=_run_model)
    _add_contest(parser, required=True)
    _add_rotation(parser, "memory, for its read rate,")
    options.add_json(parser)


def _run_model(arguments: argparse.Namespace) -> None:
    time_model(_contest(arguments), arguments.rotate_mb, arguments.json)


def time_model(contest: Contest, rotated_mb: int, as_json: bool = False) -> None:
    subject = contest.subject
    # First, since a failure after the contest would cost its results.
    with measuring(subject.device):
        rate = Setup(subject.device, [], rotated_mb * 10**6).read_rate / 1e9
    device_for(subject.device).release()
    rows = [{**row, "share_of_read_rate": row["gb_per_s"] / rate} for row in contest.run()]
    if as_json:
        model = {
            "model": subject.name,
            "random_weights": subject.is_shape,
            "layers": subject.layers,
        }
        how = {"expert_budget": subject.expert_budget, "dtype": dtype_name(subject.dtype)}
        workload = contest.workload._asdict()
        _print_json(subject.device, rows, **model, **how, **workload, read_gb_per_s=rate)
    elif rows:
        facts = f"{contest.describe()}; read rate {rate:.1f} GB/s"
        _print_table(subject.device, facts, tables.model_table(rows))
    if contest.failures:
        raise contest.failures[0]


def _add_all(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "all",
        help="every benchmark, into one report",
        description="Run the linear, moe and kv benchmarks, and the model's if a model or --shape "
        "is given. Write one Markdown report, and its figures as JSON.",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="default: a new one, named for the time"
    )
    parser.add_argument("--plot", action="store_true", help="add pictures; needs matplotlib")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    help = "time nothing, and write the report again from this folder or JSON file"
    parser.add_argument("--from", dest="saved", type=Path, metavar="REPORT", help=help)
    _add_rotation(parser, "weights")
    _add_contest(parser, required=False)
    parser.set_defaults(run=_run_all, defaults=vars(parser.parse_args([])))


def _command(arguments: argparse.Namespace) -> str:
    """One that repeats the run: every setting that is not the default."""
    words = ["torch-metalq", "bench", "all", *filter(None, [arguments.model])]
    for name, default in arguments.defaults.items():
        if name in ("model", "output") or (value := getattr(arguments, name)) == default:
            continue
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [options.flag(name), *map(dtype_name, values)]
    return shlex.join(words)


def _check_names_are_free(folder: Path, plot: bool) -> None:
    """Unless a report's figures lie beside them, files of these names are somebody else's."""
    if not (folder / reports.JSON_NAME).exists():
        for name in (reports.MARKDOWN_NAME, *(PICTURE_NAMES if plot else ())):
            if (folder / name).exists():
                raise FileExistsError(f"{folder / name} would be replaced; name a new --output")


def _finish(report: reports.Report, folder: Path, plot: bool) -> None:
    reports.write_report(report, folder, {})
    if plot:
        reports.write_report(report, folder, draw_pictures(report, folder))
    print(folder / reports.MARKDOWN_NAME)


def _rewrite(arguments: argparse.Namespace) -> None:
    if arguments.model or arguments.shape or arguments.quick or arguments.device:
        raise ValueError("--from times nothing, so it takes only --output and --plot")
    saved = arguments.saved.expanduser()
    report = reports.read_report(saved)
    folder = (arguments.output or (saved if saved.is_dir() else saved.parent)).expanduser()
    if (folder / reports.JSON_NAME).exists() and reports.read_report(folder) != report:
        raise FileExistsError(f"{folder} holds another report; name a new --output")
    _check_names_are_free(folder, arguments.plot)
    folder.mkdir(parents=True, exist_ok=True)
    _finish(report, folder, arguments.plot)


def _run_all(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        require_matplotlib(
            "" if arguments.saved else ", or leave it out and draw later with --from"
        )
    if arguments.saved:
        _rewrite(arguments)
        return
    folder = (arguments.output or Path(time.strftime("bench-%Y%m%d-%H%M%S"))).expanduser()
    if (folder / reports.JSON_NAME).exists():
        raise FileExistsError(f"{folder} holds a report already; name a new --output")
    _check_names_are_free(folder, arguments.plot)
    device = present_device(arguments.device)
    contest = _contest(arguments) if arguments.model or arguments.shape else None
    for name in ("layers", "format", "contenders", "expert_budget", "dtype"):
        if getattr(arguments, name) and not contest:
            flag = options.flag(name)
            raise ValueError(f"{flag} is for the model benchmark; give a model or --shape")
    parts = suite.parts_for(device, arguments.quick, arguments.rotate_mb * 10**6, contest)
    report = reports.new_report(device, _command(arguments))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        suite.measure_parts(parts, device, report, folder)
    finally:
        _finish(report, folder, arguments.plot)
