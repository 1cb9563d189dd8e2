"""Figures and tables for people to read."""

import sys
from collections.abc import Collection, Sequence
from itertools import islice

_UNITS = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3))


def note(text: str) -> None:
    """Progress goes to standard error, so that standard output holds results alone."""
    print(text, file=sys.stderr, flush=True)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def format_bytes(count: int) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if count >= size), ("B", 1))
    return f"{count / size:.1f} {unit}" if size > 1 else f"{count} B"


def format_names(names: Collection[str], most: int = 3) -> str:
    shown = ", ".join(islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Columns two spaces apart, each aligned by its `<` or `>`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in rows
    )
