"""Figures and tables for people to read, in which a file's text is never more than text."""

import re
import sys
from collections.abc import Collection, Sequence
from itertools import islice

_UNITS = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
# Controls but for tabs and the ends of lines, what reorders text, and what UTF-8 cannot hold.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)
# Only an underscore that ends a word can close an emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|_(?![^\W_])")


def escaped(text: str) -> str:
    """A name or a value on one line, with all that cannot be seen spelled out as Python does."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped_prose(text: str) -> str:
    """Keeps lines and tabs, and the joiners and spaces that scripts and emoji need."""
    return _ACTIVE.sub(lambda found: escaped(found[0]), text)


def escaped_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", escaped(text))


def note(text: str) -> None:
    """Progress goes to standard error, so that standard output holds results alone."""
    print(escaped_prose(text), file=sys.stderr, flush=True)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def format_bytes(count: int) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if count >= size), ("B", 1))
    return f"{count / size:.1f} {unit}" if size > 1 else f"{count} B"


def format_names(names: Collection[str], most: int = 3) -> str:
    shown = escaped(", ".join(islice(names, most)))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Columns two spaces apart, each aligned by its `<` or `>`."""
    rows = [list(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in rows
    )
