"""The flags by which a command gets importance."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._quantize import calibrate
from .._quantize.calibration import (
    DEFAULT_CALIBRATION_WINDOWS,
    DEFAULT_WINDOW_TOKENS,
    ShortTextError,
)
from .._quantize.imatrix import read_entries
from . import options
from .text_files import read_text

if TYPE_CHECKING:
    from .._hf.loading import ImportanceSource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("importance (better quality at the same size)")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--calibrate", type=Path, metavar="FILE", help="run the float model over this text first"
    )
    source.add_argument(
        "--imatrix", type=Path, metavar="FILE", help="a file from llama.cpp's llama-imatrix"
    )
    group.add_argument(
        "--calibration-windows",
        type=options.positive_int,
        default=DEFAULT_CALIBRATION_WINDOWS,
        metavar="N",
        help="the most windows of tokens that --calibrate reads (default: %(default)s)",
    )


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ShortTextError as error:
        raise ValueError(f"{path}: {error}") from error


def from_arguments(arguments: argparse.Namespace) -> "Path | ImportanceSource | None":
    """Reads the file now, so that a bad one is reported before a model is loaded."""
    if arguments.imatrix:
        read_entries(arguments.imatrix)
        return Path(arguments.imatrix)
    if not arguments.calibrate:
        return None
    windows = arguments.calibration_windows
    text = read_text(arguments.calibrate, windows * DEFAULT_WINDOW_TOKENS)

    def collect(model: Any, tokenizer: Any) -> dict[str, Tensor]:
        with naming_file(arguments.calibrate):
            return calibrate(model, tokenizer, text, windows=windows, progress=True)

    return collect
