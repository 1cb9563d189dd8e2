"""The `torch-metalq` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__
from . import bench, doctor, evaluate, generate, inspect, quantize, tune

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
    quantize.add_parser(commands)
    inspect.add_parser(commands)
    evaluate.add_parser(commands)
    bench.add_parser(commands)
    tune.add_parser(commands)
    doctor.add_parser(commands)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
            raise
        explains_itself = isinstance(error, ValueError | OSError | RuntimeError)
        kind = "" if explains_itself else f"{type(error).__name__}: "
        print(f"torch-metalq: error: {kind}{error}", file=sys.stderr)
        return 1
