"""Reads a text file in whichever way an editor saved it."""

import codecs
import re
import unicodedata
import warnings
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f\ue000-\uf8ff\ufffd]")
# Far more than a token takes, even in UTF-32.
_MOST_BYTES_A_TOKEN = 64


def _decode(data: bytes, encoding: str, is_whole: bool, errors: str = "strict") -> str:
    return codecs.getincrementaldecoder(encoding)(errors).decode(data, final=is_whole)


def _looks_binary(text: str) -> bool:
    return "\0" in text or len(_CONTROL.findall(text)) > 0.02 * len(text)


def _binary_error(path: Path, has_nul: bool) -> ValueError:
    sign = " (it holds a NUL byte)" if has_nul else ""
    return ValueError(f"{path} is a binary file, not plain text{sign}")


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark, told by which reading has spaces and line ends."""

    def blanks(encoding: str) -> int:
        text = _decode(data, encoding, False, "replace")
        return 0 if _looks_binary(text) else sum(map(text.count, " \n\r"))

    best = max((name for name in _MARKS.values() if name != "utf-8"), key=blanks)
    return best if blanks(best) * 2000 > len(data) else None


def _narrow_encoding(data: bytes, path: Path) -> str:
    as_utf8 = _decode(data, "utf-8", False, "replace")
    bad = as_utf8.count("\ufffd")
    # Valid sequences of several bytes hardly arise by chance, so with them it is UTF-8, if damaged.
    if sum(not character.isascii() for character in as_utf8) >= 2 * bad:
        return "utf-8"
    # Western languages keep mostly to ASCII. Anything else would decode, but to nonsense.
    if sum(byte > 127 for byte in data) > 0.25 * len(data):
        raise ValueError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    warnings.warn(f"{path} is not UTF-8, so it is read as Windows-1252", stacklevel=2)
    return "cp1252"


def _split_encoding(data: bytes, path: Path) -> tuple[str, bytes]:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding, data.removeprefix(mark)
    if b"\0" in data and (wide := _wide_encoding(data)):
        return wide, data
    if data.startswith(b"%PDF-") or _looks_binary(data.decode("latin-1")):
        raise _binary_error(path, has_nul=b"\0" in data)
    return _narrow_encoding(data, path), data


def read_text(path: Path, tokens: int) -> str:
    """Enough of the file's start for this many tokens, with `\\n` ending each line."""
    most = max(1 << 20, _MOST_BYTES_A_TOKEN * tokens)
    with path.expanduser().open("rb") as file:
        data = file.read(most)
    is_whole = len(data) < most
    encoding, data = _split_encoding(data, path)
    try:
        text = _decode(data, encoding, is_whole)
    except UnicodeDecodeError as error:
        line = _decode(data[: error.start], encoding, False).count("\n") + 1
        raise ValueError(
            f"{path} is not valid {encoding.upper()} in line {line}; save it again as UTF-8"
        ) from None
    if "\0" in text:
        raise _binary_error(path, has_nul=True)
    # Joined files keep their marks, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    # An accent saved apart from its letter would be tokenised differently.
    return unicodedata.normalize("NFC", text)
