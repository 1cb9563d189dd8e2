"""The `torch-metalq` command."""

import argparse
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__
from .._base.text import note
from .._gguf import quote
from . import bench, cache, doctor, evaluate, generate, inspect, quantize, report, serve, tune
from .streams import escaping_output

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-metalq",
        description="Run Hugging Face models on packed GGML weights inside PyTorch.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    generate.add_parser(commands)
    serve.add_parser(commands)
    quantize.add_parser(commands)
    inspect.add_parser(commands)
    evaluate.add_parser(commands)
    bench.add_parser(commands)
    tune.add_parser(commands)
    doctor.add_parser(commands)
    report.add_parser(commands)
    cache.add_parser(commands)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # Python 3.11 gives up on an optional argument as soon as a flag follows the one before it.
    if rest and (name := getattr(arguments, "last", None)) and getattr(arguments, name) is None:
        late = argparse.ArgumentParser(add_help=False)
        late.add_argument(name, nargs="?")
        arguments, rest = late.parse_known_args(rest, arguments)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def _show_traceback(_: Any, error: BaseException, __: Any) -> None:
    note("".join(traceback.format_exception(error)).rstrip())


def _describe(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
        # From tokenizers, which cannot take the name of every file that Python can.
        return f"{quote(error.object, 300)} is not valid UTF-8; if it names a file, rename that"
    explains_itself = isinstance(error, ValueError | OSError | RuntimeError)
    return str(error) if explains_itself else f"{type(error).__name__}: {error}"


@escaping_output()
def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(arguments.run(arguments) or 0)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        if arguments.traceback:
            sys.excepthook = _show_traceback
            raise
        note(f"torch-metalq: error: {_describe(error)}")
        return 1
