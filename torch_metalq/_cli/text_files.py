"""Reads a user's text file in whichever way an editor saved it."""

import codecs
import re
import unicodedata
import warnings
from pathlib import Path

import chardet

# With other code pages to choose from, chardet mistakes some Windows-1252 texts for them.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
# Far more than a token takes, even in UTF-32.
_MOST_BYTES_A_TOKEN = 64


def decode(data: bytes, what: str, is_whole: bool = True) -> str:
    """`what` names the text in errors. The start of a longer one may end within a character."""
    found = chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    if (encoding := found["encoding"]) is None:
        raise ValueError(f"{what} is a binary file, not plain text ({found['mime_type']})")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{what} is not valid {encoding.upper()} in line {line}; give it as UTF-8"
        ) from None
    if encoding == "Windows-1252":
        warnings.warn(
            f"{what} is not UTF-8, so it is read as Windows-1252; if it is not, give it as UTF-8",
            stacklevel=3,
        )
    return text


def read_text(path: Path, tokens: int) -> str:
    """Enough of the file's start for this many tokens, with `\\n` ending each line."""
    most = max(1 << 20, _MOST_BYTES_A_TOKEN * tokens)
    with path.expanduser().open("rb") as file:
        data = file.read(most)
    return as_text(data, str(path), is_whole=len(data) < most)


def as_text(data: bytes, what: str, is_whole: bool = True) -> str:
    """Decoded, and the same whichever system saved it."""
    text = decode(data, what, is_whole)
    # Joined files keep their marks, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if not text.strip():
        raise ValueError(f"{what} is empty")
    # An accent saved apart from its letter would be tokenised differently.
    return unicodedata.normalize("NFC", text)
