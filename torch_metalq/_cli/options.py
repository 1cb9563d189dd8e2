"""The flags that the commands share, and the types of their values."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from .._base.amounts import parse_size
from .._formats import FORMATS, find_format
from .._formats.recipes import DEFAULT_RECIPE, RECIPES, find_recipe
from .._hf.packing import Calibration, Packing
from .._quantize.calibration import DEFAULT_CALIBRATION_WINDOWS, DEFAULT_WINDOW_TOKENS
from .._quantize.imatrix import read_entries
from .._stream import parse_budget
from .text_files import read_text

_Number = TypeVar("_Number", int, float)
_Value = TypeVar("_Value")

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "f16"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}

MODEL_HELP = (
    "a name on the Hugging Face Hub, a folder, a GGUF file, OWNER/REPO:Q4_K_M or "
    "OWNER/REPO/FILE.gguf"
)
_ENCODED = [name for name, format in FORMATS.items() if format._largest is not None]
RECIPE_HELP = (
    f"a recipe ({', '.join(RECIPES)}) or a format ({', '.join(_ENCODED)}) "
    f"(default: {DEFAULT_RECIPE}, and a model that is already packed stays as it is)"
)


def _checked(parse: Callable[[str], _Value], text: str) -> _Value:
    """argparse would hide a ValueError's message."""
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def format_name(text: str) -> str:
    return _checked(find_format, text).name


def recipe_name(text: str) -> str:
    return _checked(find_recipe, text).name


def expert_budget(text: str) -> str:
    _checked(parse_budget, text)
    return text


def size(text: str) -> int:
    return _checked(partial(parse_size, name="a size"), text)


def float_dtype(text: str) -> torch.dtype:
    if text.lower() not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not float32, float16 or bfloat16")
    return _DTYPES[text.lower()]


def kv_bits(text: str) -> tuple[int, int]:
    """The widths of keys and of values. One number serves for both."""
    widths = [part.strip() for part in text.split(",")]
    if len(widths) > 2 or not set(widths) <= {"4", "8"}:
        raise argparse.ArgumentTypeError(
            f"expected 4 or 8, or one for keys and one for values such as 8,4; got {text!r}"
        )
    return int(widths[0]), int(widths[-1])


def number(
    kind: type[_Number], expected: str, accepts: Callable[[_Number], bool]
) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_int = number(int, "a whole number above 0", lambda value: value > 0)
non_negative_int = number(int, "a whole number from 0 up", lambda value: value >= 0)
positive_float = number(float, "a number above 0", lambda value: value > 0)


def add_count(parser: argparse.ArgumentParser, name: str, default: int, help: str = "") -> None:
    shown = f"{help} (default: {default})" if help else f"default: {default}"
    parser.add_argument(flag(name), type=positive_int, default=default, help=shown)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_model(parser: argparse.ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, help=MODEL_HELP)


def add_adapter(parser: argparse.ArgumentParser, use: str) -> None:
    parser.add_argument(
        "--adapter",
        metavar="DIR",
        help=f"a LoRA adapter that PEFT saved, here or on the Hub, {use}",
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=float_dtype,
        help="of activations: float32, float16 or bfloat16 "
        "(default: float32 on the CPU, the checkpoint's on a GPU)",
    )


def add_expert_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--expert-budget",
        type=expert_budget,
        metavar="SIZE",
        help="keep only this much of a packed model's experts in memory, such as 4GB or 50%%, "
        "and read the others from its file as they are needed",
    )


def add_mmproj(parser: Any, default: str) -> None:
    help = f"the projector that holds a GGUF model's vision tower (default: {default})"
    parser.add_argument("--mmproj", metavar="FILE", help=help)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="mps, cuda, cuda:1 or cpu (default: the best one on this machine)"
    )


def add_importance(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("calibration (better quality at the same size)")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="round the weights to suit this text, with error feedback",
    )
    source.add_argument(
        "--imatrix", type=Path, metavar="FILE", help="a file from llama.cpp's llama-imatrix"
    )
    group.add_argument(
        "--calibration-windows",
        type=positive_int,
        default=DEFAULT_CALIBRATION_WINDOWS,
        metavar="N",
        help="the most windows of tokens that --calibrate reads (default: %(default)s)",
    )


def read_importance(arguments: argparse.Namespace) -> Packing:
    """Reads the file now, so that a bad one is reported before a model is loaded."""
    if arguments.imatrix:
        read_entries(arguments.imatrix)
        return Packing(importance=arguments.imatrix.expanduser())
    if not arguments.calibrate:
        return Packing()
    windows = arguments.calibration_windows
    text = read_text(arguments.calibrate, windows * DEFAULT_WINDOW_TOKENS)
    return Packing(calibration=Calibration(text, windows, str(arguments.calibrate)))


def _override(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not pattern.strip():
        raise argparse.ArgumentTypeError(
            f"expected LAYERS=FORMAT, such as lm_head=q8_0; got {text!r}"
        )
    return pattern.strip(), recipe_name(name.strip())


def add_packing(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--format", type=recipe_name, help=RECIPE_HELP)
    choice.add_argument(
        "--size",
        type=size,
        help="choose each matrix's format, to fill this size and not pass it, such as 8GB",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="LAYERS",
        help="leave these layers in float, such as lm_head, layers.0 or '*_proj'; may be repeated",
    )
    parser.add_argument(
        "--override",
        type=_override,
        action="append",
        default=[],
        metavar="LAYERS=FORMAT",
        help="give these layers another format or recipe; may be repeated; the first match wins",
    )
    add_importance(parser)


def read_packing(arguments: argparse.Namespace) -> Packing:
    overrides: dict[str, str] = {}
    for pattern, name in arguments.override:
        if overrides.setdefault(pattern, name) != name:
            raise ValueError(f"--override gives {pattern} both {overrides[pattern]} and {name}")
    choices = {"format": arguments.format, "skip": tuple(arguments.skip), "overrides": overrides}
    return replace(read_importance(arguments), **choices, size=arguments.size)
