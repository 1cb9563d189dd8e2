"""The report of `bench all`. The JSON holds everything, and the Markdown is made from it alone."""

import json
import platform
from collections.abc import Iterator, Mapping
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .. import __version__, backend
from .._base.files import replacing_file
from .._base.text import escaped, escaped_markdown
from .._device import device_for
from . import tables
from .tables import Row

JSON_NAME, MARKDOWN_NAME = "report.json", "report.md"
DONE, FAILED, INTERRUPTED, NOT_RUN = "done", "failed", "interrupted", "not run"
_VERSION = 1

_LINEAR_KINDS = ("tokens", "formats", "large")
_TABLES = {
    **dict.fromkeys(_LINEAR_KINDS, tables.linear_table),
    "moe": tables.moe_table,
    "kv_read": tables.read_table,
    "kv_attention": tables.attention_table,
    "model": tables.model_table,
}
_SPEEDUPS = ("speedup_over_bf16", "speedup_over_transformers", "speedup_over_sdpa")

Report = dict[str, Any]


def machine_facts(device: torch.device) -> Row:
    return {"device": device_for(device).name, "backend": backend(device)}


def _machine(device: torch.device) -> Row:
    return {
        **machine_facts(device),
        "system": f"{platform.system()} {platform.release()} on {platform.machine()}",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": version("transformers"),
        "torch-metalq": __version__,
        "date": date.today().isoformat(),
    }


def new_report(device: torch.device, command: str) -> Report:
    machine = _machine(device)
    return {"report_version": _VERSION, "command": command, "machine": machine, "parts": []}


def _write_json(path: Path, figures: Row) -> None:
    with replacing_file(path) as file:
        file.write_text(json.dumps(figures, indent=1) + "\n", "utf-8")


def write_study(path: Path | None, device: torch.device, figures: Row) -> None:
    """For the `--json` of a developer's measurement, from which the manual's tables are made."""
    if path:
        _write_json(path, {"machine": _machine(device), **figures})


def read_report(path: Path) -> Report:
    """From its JSON file, or from the folder that holds that."""
    path = path / JSON_NAME if path.is_dir() else path
    try:
        report: Report = json.loads(path.read_bytes())
        if report["report_version"] != _VERSION:
            raise ValueError(f"its version is {report['report_version']!r}, and not {_VERSION}")
        markdown(report, {})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a report of `bench all`: {cause}") from error
    return report


def results_of(report: Report, *kinds: str) -> list[Row]:
    return [row for part in report["parts"] if part["kind"] in kinds for row in part["results"]]


def is_ours(row: Row) -> bool:
    return bool(row.get("kernel", "").startswith("metalq "))


def best_read_rate(report: Report) -> float | None:
    """In GB/s. A mat-vec may beat the plain readers, and then it is the better ceiling."""
    rows = results_of(report, "read_rate", "kv_read", *_LINEAR_KINDS)
    return max((row["gb_per_s"] for row in rows), default=None)


def _losses(rows: list[Row]) -> str | None:
    ratios = [row[name] for row in rows if is_ours(row) for name in _SPEEDUPS if name in row]
    if not (lost := [ratio for ratio in ratios if ratio < 1]):
        return None
    return f"Ours is the slower in {len(lost)} of {len(ratios)} cases, at worst {min(lost):.2f}x."


def _section(part: Mapping[str, Any], best: float | None) -> Iterator[str | None]:
    yield f"## {escaped_markdown(part['title'])}"
    if part["status"] != DONE:
        errors = "; ".join(" ".join(error.split()) for error in part["errors"])
        status = escaped_markdown(part["status"].capitalize())
        yield f"**{status}.** {escaped_markdown(errors)}".rstrip()
    if not (rows := part["results"]):
        return
    if part["kind"] == "read_rate":
        yield (
            f"Torch's plain readers reached {rows[0]['gb_per_s']:.1f} GB/s. Shares are of the best "
            f"rate at which anything read in this run, {best:.1f} GB/s."
        )
        return
    # A stored report's tables stay as they were written.
    if best and part["kind"] != "model":
        rows = [{**row, "share_of_read_rate": row["gb_per_s"] / best} for row in rows]
    table = _TABLES[part["kind"]](rows)
    yield table._replace(rows=[list(map(escaped_markdown, row)) for row in table.rows]).markdown()
    yield tables.describe_gate(rows) if part["kind"] == "kv_read" else _losses(rows)


def markdown(report: Report, pictures: Mapping[str, str]) -> str:
    """`pictures` has the caption of each, by its file's name."""
    machine, best = report["machine"], best_read_rate(report)
    command = escaped(report["command"])
    fence = "~~~" if command.lstrip().startswith("`") else "```"
    blocks = [
        "# " + escaped_markdown(f"torch-metalq on {machine['device']}"),
        f"{fence}sh\n{command}\n{fence}",
        "\n".join("- " + escaped_markdown(f"{name}: {value}") for name, value in machine.items()),
        f"Times are medians. The raw figures are in [{JSON_NAME}]({JSON_NAME}).",
        *(f"![{caption}]({name})" for name, caption in pictures.items()),
        *(block for part in report["parts"] for block in _section(part, best)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def write_report(report: Report, folder: Path, pictures: Mapping[str, str]) -> None:
    _write_json(folder / JSON_NAME, report)
    with replacing_file(folder / MARKDOWN_NAME) as file:
        file.write_text(markdown(report, pictures), "utf-8")
