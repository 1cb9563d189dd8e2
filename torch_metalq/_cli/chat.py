"""A chat's messages and commands, from a terminal or from a pipe."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.text import note
from .prompts import decoded

if TYPE_CHECKING:
    from .._hf.conversation import Conversation

_HELP = """\
/clear       forget the conversation
/image FILE  add a picture to your next message, if the model takes pictures
/exit        end the chat, as Ctrl-D does
/help        show this list
Enter sends a message, and Alt-Enter starts a new line. A pasted text is one message.
The up arrow and Ctrl-R find earlier messages. Ctrl-C stops an answer."""
_COMMANDS = ("/clear", "/image", "/exit", "/quit", "/help")


def _typed() -> Iterator[str]:
    """The history lasts for this chat alone, so nothing that was typed reaches the disk."""
    # Not at the top, since only a terminal has a use for it.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import Condition
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    # sys.stdout would spell out the codes that move the cursor.
    editor = PromptSession[str](key_bindings=keys, output=create_output(sys.__stdout__))
    line = editor.default_buffer
    keys.add("escape", "enter")(lambda _: line.newline(copy_margin=False))
    keys.add("c-c", filter=Condition(lambda: bool(line.text)))(lambda _: line.reset())
    with suppress(EOFError):
        while True:
            print(flush=True)
            yield editor.prompt("> ")


def _piped() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input()


def _file_name(typed: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not typed:
        raise ValueError("give a file after /image")
    with suppress(ValueError):
        if not Path(typed).expanduser().exists() and len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed


def chat(
    conversation: "Conversation",
    answer: Callable[[str, list[Any]], None],
    images: list[Any],
    read_image: Callable[[str], Any],
) -> None:
    """`images` wait for the next message, and `read_image` gives another from its file's name."""
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    note("Type a message. /help lists the commands, and /exit or Ctrl-D ends the chat.")
    if not sys.stdin.isatty():
        note("Each piped line is a message. To send them all as one, give - as the prompt.")
    if conversation.takes_images:
        note("/image FILE adds a picture to your next message.")
    for line in _typed() if at_terminal else _piped():
        try:
            command, _, rest = line.strip().partition(" ")
            if command == "/image" and "\n" not in rest:
                images.append(read_image(_file_name(rest.strip())))
                continue
            message = decoded(line, "the message").strip()
        except (ValueError, OSError) as error:
            note(str(error))
            continue
        if message in ("/exit", "/quit"):
            return
        if message == "/clear":
            conversation.clear()
            images.clear()
        elif message == "/help":
            note(_HELP)
        elif at_terminal and re.fullmatch(r"/[a-zA-Z?]+", message):
            note(f"{message} is not a command; those are {', '.join(_COMMANDS)}")
        elif message:
            try:
                answer(message, images)
                images.clear()
            except KeyboardInterrupt:
                note("\n[stopped]")
            except ValueError as error:
                note(f"{error}; /clear starts again")
