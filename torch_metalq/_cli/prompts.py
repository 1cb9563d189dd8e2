"""Text from an argument or from standard input, whose bytes the locale may not have understood."""

import io
import re
import sys

from .text_files import decode

# Python's stand-ins for bytes that it could not decode.
_UNDECODED = re.compile("[\ud800-\udfff]")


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
