"""Writes the texts on which the manual compares quantizers, into the current folder.

It needs Debian's bible-kjv and golang-1.19-src. The manual's figures used Python 3.11's own files.
"""

import re
import subprocess
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

_GO, _PYTHON = Path("/usr/share/go-1.19/src"), Path(sysconfig.get_path("stdlib"))
_PROGRAMS = (
    *(_PYTHON / "argparse.py", _GO / "net/http/transport.go"),
    *(_PYTHON / "tarfile.py", _GO / "go/parser/parser.go"),
    *(_PYTHON / "asyncio/base_events.py", _GO / "encoding/json/decode.go"),
    *(_PYTHON / "zipfile.py", _GO / "text/template/exec.go"),
)
_PIECES = 64


def _pieces(text: str) -> list[str]:
    """In such an order that the first few are spread over all of it."""
    order = sorted(range(_PIECES), key=lambda index: f"{index:06b}"[::-1])
    starts = (text.index("\n", index * (len(text) // _PIECES)) + 1 for index in order)
    return [text[start : start + 2000].rsplit("\n", 1)[0] for start in starts]


def calibration() -> str:
    """The King James Bible and Python's language reference, in turn."""
    verses = subprocess.check_output(["bible", "-l", "10000", "gen1:1-rev22:21"], text=True)
    sources = re.sub(r"(?m)^ +\d+ ", "", verses), "\n".join(dict.fromkeys(topics.values()))
    return "\n\n".join(piece for pair in zip(*map(_pieces, sources), strict=True) for piece in pair)


def prose() -> str:
    return (_GO / "testdata/Isaac.Newton-Opticks.txt").read_text("utf-8")[100_000:300_000]


def code() -> str:
    """Past their licences and imports."""
    programs = [path.read_text("utf-8") for path in _PROGRAMS]
    return "\n".join(
        text[at : at + 2500] for at in range(12_000, 32_000, 2500) for text in programs
    )


if __name__ == "__main__":
    for make in (calibration, prose, code):
        Path(f"{make.__name__}.txt").write_text(make(), "utf-8")
