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


def read_text(path: Path, tokens: int) -> str:
    """Enough of the file's start for this many tokens, with `\\n` ending each line."""
    most = max(1 << 20, _MOST_BYTES_A_TOKEN * tokens)
    with path.expanduser().open("rb") as file:
        data = file.read(most)
    found = chardet.detect(
        data, max_bytes=most, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    if (encoding := found["encoding"]) is None:
        raise ValueError(f"{path} is a binary file, not plain text ({found['mime_type']})")
    try:
        # The start of a longer file may end within a character.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < most)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path} is not valid {encoding.upper()} in line {line}; save it again as UTF-8"
        ) from None
    if encoding == "Windows-1252":
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252; if it is not, save it as UTF-8",
            stacklevel=2,
        )
    # Joined files keep their marks, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    # An accent saved apart from its letter would be tokenised differently.
    return unicodedata.normalize("NFC", text)
