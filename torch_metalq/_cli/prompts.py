"""Text from an argument or from standard input, whose bytes the locale may not have understood."""

import io
import re
import sys
import warnings

# Python's stand-ins for bytes that it could not decode.
_UNDECODED = re.compile("[\ud800-\udfff]+")


def decoded(text: str, what: str) -> str:
    """Such bytes are read as those of a text file are: as UTF-8, or else as Windows-1252."""

    def decode(run: re.Match[str]) -> str:
        data = run[0].encode("ascii", "surrogateescape")
        try:
            return data.decode("utf-8")
        except UnicodeDecodeError:
            guess = data.decode("cp1252")
        warnings.warn(f"{what} is not UTF-8, so it is read as Windows-1252", stacklevel=1)
        return guess

    if "\0" in text:
        raise ValueError(f"{what} has zero bytes, as UTF-16 does; give it as UTF-8")
    try:
        # An editor may begin a file that is piped in with a mark.
        return _UNDECODED.sub(decode, text).removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(f"{what} is in an unknown encoding; give it as UTF-8") from None


def keep_undecodable_input() -> None:
    """Or one such byte would lose all the lines that were read with it."""
    if sys.stdin is None:
        raise ValueError("standard input is closed, so there can be no chat; give a prompt")
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors != "surrogateescape":
        sys.stdin.reconfigure(errors="surrogateescape")
