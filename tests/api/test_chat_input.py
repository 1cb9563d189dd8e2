"""How a prompt or a chat's messages arrive: typed, pasted or piped."""

import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest

from tests.support.command import run
from tests.support.models import save_tiny_model

TEXT = "Café, the first line.\nThe second line.\n\nThe last."
SHORT = ("--max-new-tokens", "4", "--device", "cpu")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def piped(tiny, capsys, monkeypatch):
    def piped(data, *prompt):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        return run(capsys, "generate", tiny, *prompt, *SHORT)

    return piped


def prompt_lengths(err):
    return re.findall(r"prefill: \S+ tokens/s \((\d+) tokens", err)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_piped_text_is_one_prompt(piped, encoding, end):
    _, expected, expected_err = piped(b"", TEXT)
    status, out, err = piped(f"{TEXT}\n".replace("\n", end).encode(encoding), "-")
    assert (status, out, prompt_lengths(err)) == (0, expected, prompt_lengths(expected_err))
    assert len(prompt_lengths(err)) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \n", "standard input is empty"), (b"a" * (16 * 10**6 + 1), "at most 16.0 MB")],
    ids=["empty", "endless"],
)
def test_a_bad_one_is_refused_before_the_model_loads(piped, data, message):
    status, _, err = piped(data, "-")
    assert (status, message in err, "Loading" in err) == (1, True, False)


def test_a_piped_chat_takes_a_message_a_line_and_says_so(piped):
    status, _, err = piped(b"/help\nHi\nAnd then?\n")
    assert (status, len(prompt_lengths(err))) == (0, 2)
    assert "give - as the prompt" in err
    assert "/clear       forget the conversation" in err


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def read_until(self, pattern):
        """And then until the editor has turned bracketed paste on, and so is listening."""
        seen = ""
        while not re.search(pattern + r".*\x1b\[\?2004h", seen, re.DOTALL):
            assert select.select([self._descriptor], [], [], 120)[0], seen
            seen += os.read(self._descriptor, 4096).decode(errors="replace")
        return seen

    def type(self, keys, until="prefill"):
        os.write(self._descriptor, keys.encode())
        return self.read_until(until)


@pytest.mark.slow
def test_a_terminal_edits_pastes_and_remembers(tiny, piped):
    of_text, of_word = (prompt_lengths(piped(b"", each)[2]) for each in (TEXT, "one two"))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "torch_metalq", "generate", tiny, *SHORT]
    settings = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=settings, **streams) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours)
            terminal.read_until("Type a message")
            up, home, clear = "\x1b[A", "\x01", ("/clear\r", r"\?2004l")
            pasted = "\x1b[200~" + TEXT.replace("\n", "\r") + "\x1b[201~\r"
            assert prompt_lengths(terminal.type(pasted)) == of_text
            terminal.type(*clear)
            assert prompt_lengths(terminal.type(f"dropped\x03two{home}one \r")) == of_word
            terminal.type(*clear)
            assert prompt_lengths(terminal.type(f"{up}{up}\r")) == of_word
            terminal.type("/hepl\r", "/hepl is not a command")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
