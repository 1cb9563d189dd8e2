"""`torch-metalq bench all`: one run, one report."""

import argparse
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..._backends import present_device
from ..._bench.model.memory import release
from . import report as reports
from .model import Contest, add_model_options
from .parts import Measured, Part, kernel_parts
from .pictures import draw_pictures, require_matplotlib
from .report import Report
from .shared import add_rotation, note


def add_parser(benchmarks: Any) -> None:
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
    parser.add_argument(
        "--from",
        dest="saved",
        type=Path,
        metavar="REPORT",
        help="time nothing, and write the report again from this folder or JSON file",
    )
    add_rotation(parser, "weights")
    add_model_options(parser, required=False)
    parser.set_defaults(run=_run, defaults=vars(parser.parse_args([])))


def _model_parts(arguments: argparse.Namespace) -> list[Part]:
    if not arguments.model and not arguments.shape:
        for name in ("layers", "format", "contenders", "expert_budget", "dtype"):
            if getattr(arguments, name):
                flag = name.replace("_", "-")
                raise ValueError(f"--{flag} is for the model benchmark; give a model or --shape")
        return []
    contest = Contest.of(arguments)
    # So that a mistyped name shows now, and not after the other parts.
    contest.subject.outline()
    return [Part("model", f"Model: {contest.describe()}", lambda: Measured(*contest.run()))]


def _measure(part: Part, entry: dict[str, Any]) -> Sequence[Exception]:
    """Fills in the part's entry, and returns its errors."""
    start = time.perf_counter()
    try:
        results, failures = part.measure()
    except KeyboardInterrupt:
        entry["status"] = reports.INTERRUPTED
        raise
    except Exception as error:
        # Its frames would keep the part's tensors alive.
        results, failures = [], [error.with_traceback(None)]
    entry.update(
        status=reports.FAILED if failures else reports.DONE,
        errors=[f"{type(error).__name__}: {error}" for error in failures],
        results=list(map(asdict, results)),
        seconds=round(time.perf_counter() - start, 1),
    )
    return failures


def _command(arguments: argparse.Namespace) -> str:
    """One that repeats the run: every setting that is not the default."""
    words = ["torch-metalq", "bench", "all", *filter(None, [arguments.model])]
    for name, default in arguments.defaults.items():
        if name in ("model", "output") or (value := getattr(arguments, name)) == default:
            continue
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name.replace('_', '-')}", *(str(v).removeprefix("torch.") for v in values)]
    return shlex.join(words)


def _finish(report: Report, folder: Path, plot: bool) -> None:
    reports.write_report(report, folder, {})
    if plot:
        reports.write_report(report, folder, draw_pictures(report, folder))
    print(folder / reports.MARKDOWN_NAME)


def _rewrite(arguments: argparse.Namespace) -> None:
    if arguments.model or arguments.shape or arguments.quick or arguments.device:
        raise ValueError("--from times nothing, so it takes only --output and --plot")
    saved = arguments.saved.expanduser()
    report = reports.read_report(saved)
    home = saved if saved.is_dir() else saved.parent
    folder = (arguments.output or home).expanduser()
    if (folder / reports.JSON_NAME).exists() and reports.read_report(folder) != report:
        raise FileExistsError(f"{folder} holds another report; name a new --output")
    folder.mkdir(parents=True, exist_ok=True)
    _finish(report, folder, arguments.plot)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        later = "" if arguments.saved else ", or leave it out and draw later with --from"
        require_matplotlib(later)
    if arguments.saved:
        _rewrite(arguments)
    else:
        _measure_all(arguments)


def _measure_all(arguments: argparse.Namespace) -> None:
    folder = (arguments.output or Path(time.strftime("bench-%Y%m%d-%H%M%S"))).expanduser()
    if (folder / reports.JSON_NAME).exists():
        raise FileExistsError(f"{folder} holds a report already; name a new --output")
    device = present_device(arguments.device)
    rotated = arguments.rotate_mb * 10**6
    parts = [*kernel_parts(device, arguments.quick, rotated), *_model_parts(arguments)]
    report = reports.new_report(device, _command(arguments))
    report["parts"] = entries = [
        {"kind": p.kind, "title": p.title, "status": reports.NOT_RUN, "errors": [], "results": []}
        for p in parts
    ]
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    try:
        for number, (part, entry) in enumerate(zip(parts, entries, strict=True), start=1):
            # Before each part, since the process may be killed in it.
            reports.write_report(report, folder, {})
            note(f"[{number}/{len(parts)}] {part.title}")
            if _measure(part, entry):
                failed.append(part.title)
            note(f"      {entry['status']} in {entry['seconds']} s", *entry["errors"])
            if device.type != "cpu":
                # After a fault in a kernel this fails too, and the next part will say why.
                with suppress(RuntimeError):
                    release(device)
    finally:
        _finish(report, folder, arguments.plot)
    if failed:
        raise RuntimeError(f"the report lacks figures, because these failed: {'; '.join(failed)}")
