"""Text from an argument or from standard input, whose bytes the locale may not have understood."""

import io
import re
import sys

from .._base.text import format_bytes
from .text_files import as_text, decode

# Python's stand-ins for bytes that it could not decode.
_UNDECODED = re.compile("[\ud800-\udfff]")
# Far more than any model's context holds.
_MOST_PIPED_BYTES = 16 * 10**6


def piped_prompt() -> str:
    """All of standard input, read as a text file is."""
    if sys.stdin is None:
        raise ValueError("standard input is closed, so it cannot give the prompt")
    data = sys.stdin.buffer.read(_MOST_PIPED_BYTES + 1)
    if len(data) > _MOST_PIPED_BYTES:
        raise ValueError(f"a piped prompt may have at most {format_bytes(_MOST_PIPED_BYTES)}")
    return as_text(data, "standard input").strip()


def decoded(text: str, what: str) -> str:
    """Such bytes are read as those of a text file are."""
    if "\0" in text:
        raise ValueError(f"{what} has zero bytes, as UTF-16 does; give it as UTF-8")
    if _UNDECODED.search(text):
        text = decode(text.encode("utf-8", "surrogateescape"), what)
    # An editor may begin a file that is piped in with a mark.
    return text.removeprefix("\ufeff")


def keep_undecodable_input() -> None:
    """Or one such byte would lose all the lines that were read with it."""
    if sys.stdin is None:
        raise ValueError("standard input is closed, so there can be no chat; give a prompt")
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors != "surrogateescape":
        sys.stdin.reconfigure(errors="surrogateescape")
