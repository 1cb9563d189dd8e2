"""`torch-metalq inspect`."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._base.text import format_bytes, format_table
from .._hf.contents import Contents, read_contents

_MOST_ITEMS = 6
_LONGEST_STRING = 80
_LONGEST_ITEM = 32


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="describe a GGUF file or a checkpoint",
        description="Print a model's architecture, its size, and the bytes that each format "
        "takes. Only headers are read.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "path",
        metavar="PATH",
        type=Path,
        help="a GGUF file, any shard of a split one, or a folder of safetensors files",
    )
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--metadata", action="store_true", help="list every key and its value")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing shortened")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _as_json(contents: Contents, with_tensors: bool, with_metadata: bool) -> str:
    report = {
        "container": contents.container,
        "files": [str(file) for file in contents.files],
        **contents.facts,
        **contents.sizes(),
    }
    if with_metadata:
        report["metadata"] = contents.metadata
    if with_tensors:
        keys = ("name", "type", "shape", "bytes", "file")
        report["tensors"] = [
            dict(zip(keys, (t.name, t.type, t.shape, t.nbytes, str(t.file)), strict=True))
            for t in contents.tensors
        ]
    return json.dumps(_finite(report), indent=2)


def _shortened(value: Any, is_item: bool = False) -> str:
    if isinstance(value, list):
        if is_item and value:
            return "[...]"
        items = ", ".join(_shortened(item, is_item=True) for item in value[:_MOST_ITEMS])
        return (
            f"[{items}, ...] ({len(value):,} items)" if len(value) > _MOST_ITEMS else f"[{items}]"
        )
    if isinstance(value, float):
        # All that a float32 holds.
        return str(float(f"{value:.7g}"))
    text = str(value)
    if is_item:
        text = text if len(text) <= _LONGEST_ITEM else f"{text[:_LONGEST_ITEM]}..."
        return repr(text) if isinstance(value, str) else text
    if len(text) > _LONGEST_STRING:
        return f"{text[:_LONGEST_STRING]}... ({len(text):,} characters)"
    return text


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _summary(contents: Contents, totals: dict[str, Any]) -> str:
    shards = f", in {len(contents.files)} files" if len(contents.files) > 1 else ""
    facts = [
        (name.replace("_", " "), _shortened(value))
        for name, value in contents.facts.items()
        if value is not None
    ]
    rows = [
        ("container", contents.container),
        *facts,
        ("size", format_bytes(totals["file_bytes"]) + shards),
        ("tensors", f"{len(contents.tensors):,}"),
        ("parameters", _figure(totals["parameters"], ",")),
        ("bits per weight", _figure(totals["bits_per_weight"], ".2f")),
    ]
    return format_table(rows, "<<")


def _type_table(sizes: dict[str, Any]) -> str:
    whole = sizes["tensor_bytes"] or 1
    rows = [
        (
            name,
            f"{totals['tensor_count']:,}",
            _figure(totals["parameters"], ","),
            _figure(totals["bits_per_weight"], ".2f"),
            format_bytes(totals["tensor_bytes"]),
            f"{totals['tensor_bytes'] / whole:.1%}",
        )
        for name, totals in sizes["types"].items()
    ]
    return format_table(
        [("type", "tensors", "parameters", "bits", "size", "share"), *rows], "<>>>>>"
    )


def _flattened(metadata: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in metadata.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _shortened(value)


def _as_text(contents: Contents, with_tensors: bool, with_metadata: bool) -> str:
    sizes = contents.sizes()
    sections = [_summary(contents, sizes)]
    if contents.tensors:
        sections.append(_type_table(sizes))
    if with_metadata:
        sections.append(format_table([("key", "value"), *_flattened(contents.metadata)], "<<"))
    if with_tensors:
        rows = [
            (t.name, t.type, " x ".join(map(str, t.shape)) or "scalar", format_bytes(t.nbytes))
            for t in contents.tensors
        ]
        sections.append(format_table([("tensor", "type", "shape", "size"), *rows], "<<>>"))
    return "\n\n".join(sections)


def _run(arguments: argparse.Namespace) -> None:
    render = _as_json if arguments.json else _as_text
    contents = read_contents(arguments.path.expanduser())
    print(render(contents, arguments.tensors, arguments.metadata))
