"""Telling from its first bytes whether a file is GGUF, and if not, what it is."""

from .errors import GgufError
from .layout import MAGIC

SIGNATURE_BYTES = 64

_VERSIONS = (2, 3)
# These formats store their magic as a little-endian integer, so it reads backwards.
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")


def _what_else(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "a git-lfs pointer, not the file itself; fetch that with `git lfs pull`"
    if start.startswith(_OLD_MAGICS):
        return "an old GGML file, from before GGUF; convert the model again"
    if start[5:9] == b"\0\0\0{":
        return "a safetensors file, not GGUF"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html")):
        return "an HTML page, not GGUF; was the link to a page about the file?"
    if start.startswith(b"PK\3\4"):
        return "a zip archive or a PyTorch checkpoint, not GGUF"
    return f"not a GGUF file: it starts with {start[:8]!r}"


def gguf_version(start: bytes) -> int:
    if not start or not MAGIC.startswith(start[:4]):
        raise GgufError(_what_else(start))
    if len(start) < 8:
        raise GgufError(f"the file is cut short, at {len(start)} bytes")
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise GgufError("a big-endian GGUF file; only little-endian ones can be read")
    if version not in _VERSIONS:
        raise GgufError(f"GGUF version {version}; only versions 2 and 3 can be read")
    return version
