"""All that a command prints, from any library, passes through here, and drives no terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from .._base.text import escaped_prose

# A progress bar goes back to the start of its line, or up to the line of another bar.
_BAR_MOVE = re.compile(r"\r|(?:\x1b\[A)+\Z|")
# transformers colours its reports, which would be unreadable with those codes spelled out.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Results:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _shown(self, text: str) -> str:
        return escaped_prose(text)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(self._shown(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)


class _Progress(_Results):
    def _shown(self, text: str) -> str:
        move = _BAR_MOVE.match(text)
        start = move.end() if move else 0
        return text[:start] + escaped_prose(_COLOUR.sub("", text[start:]))


@contextmanager
def escaping_output() -> Iterator[None]:
    with ExitStack() as stack:
        # A stream that was closed when the program started is None.
        if sys.stdout is not None:
            stack.enter_context(redirect_stdout(_Results(sys.stdout)))
        if sys.stderr is not None:
            stack.enter_context(redirect_stderr(_Progress(sys.stderr)))
        yield
