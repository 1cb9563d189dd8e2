"""Argument types that the commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from .._formats import FORMATS, find_format
from .._formats.recipes import DEFAULT_RECIPE, RECIPES, find_recipe
from .._stream import parse_budget

_Number = TypeVar("_Number", int, float)

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "f16"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}

MODEL_HELP = "a name on the Hugging Face Hub, a folder, a GGUF file, or OWNER/REPO/FILE.gguf"
RECIPE_HELP = (
    f"a recipe ({', '.join(RECIPES)}) or a format ({', '.join(FORMATS)}) "
    f"(default: {DEFAULT_RECIPE}, and a model that is already packed stays as it is)"
)


def format_name(text: str) -> str:
    try:
        return find_format(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def recipe_name(text: str) -> str:
    try:
        return find_recipe(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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


def expert_budget(text: str) -> str:
    try:
        parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def number(
    kind: type[_Number], expected: str, accepts: Callable[[_Number], bool]
) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            value = kind(text)
            if math.isfinite(value) and accepts(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_int = number(int, "a whole number above 0", lambda value: value > 0)


def add_model(parser: argparse.ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, help=MODEL_HELP)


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


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="mps, cuda, cuda:1 or cpu (default: the best one on this machine)"
    )
