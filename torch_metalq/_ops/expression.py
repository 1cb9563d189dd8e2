"""The language of `_elementwise`: postfix words, over values that are float32 or int64.

Besides the operators below, `xN` loads input N, `takeN` pops an index into its first dimension, and
a number is written as Python's `repr` gives it. Integers wrap round, and a float that no int64 can
hold casts to 0. shaders/expression.h and csrc/cpu/expression.h repeat the operators.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.text import dtype_name

MOST_INPUTS = 8
MOST_WORDS = 48
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
CASTS = {dtype_name(dtype): dtype for dtype in DTYPES}

_INPUT = re.compile(r"(x|take)([0-7])")
_INTEGER = re.compile(r"-?[0-9]+")
_FLOAT = re.compile(r"-?([0-9]+(\.[0-9]+)?(e[+-][0-9]{1,3})?|inf)|nan")


def held(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x.long()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return x.float().to(dtype)
    if x.is_floating_point() and dtype != torch.bool:
        x = x.where(x.abs() < 2.0**63, 0).long()
    return x.to(dtype)


class _Word(NamedTuple):
    arity: int
    # What its operands become first. "alike" is floats if any is one; "truths" are integers.
    takes: Literal["alike", "floats", "truths"]
    function: Callable[..., Tensor]
    # None for its operands' kind.
    gives_float: bool | None = None


_WORDS = {
    **{
        name: _Word(1, "alike", partial(cast, dtype=dtype), dtype.is_floating_point)
        for name, dtype in CASTS.items()
    },
    **{name: _Word(1, "alike", getattr(torch, name)) for name in ("neg", "abs")},
    "not": _Word(1, "truths", torch.logical_not),
    **{
        name: _Word(1, "floats", getattr(torch, name))
        for name in ("exp", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid")
    },
    **{name: _Word(1, "floats", getattr(F, name)) for name in ("silu", "gelu", "softplus")},
    "gelu_tanh": _Word(1, "floats", partial(F.gelu, approximate="tanh")),
    "floor": _Word(1, "floats", torch.floor),
    **{name: _Word(2, "alike", getattr(torch, name)) for name in ("add", "sub", "mul")},
    "min": _Word(2, "alike", torch.minimum),
    "max": _Word(2, "alike", torch.maximum),
    **{name: _Word(2, "floats", getattr(torch, name)) for name in ("div", "pow")},
    **{
        name: _Word(2, "alike", getattr(torch, name), False)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": _Word(2, "truths", torch.logical_and),
    "or": _Word(2, "truths", torch.logical_or),
    "where": _Word(3, "alike", lambda condition, a, b: torch.where(condition != 0, a, b)),
}
ARITY: dict[str, int] = {name: word.arity for name, word in _WORDS.items()}


class Node(NamedTuple):
    """An operator, "x", "take" or "literal". Its operands are cast to the kinds that it takes."""

    word: str
    is_float: bool
    operands: tuple["Node", ...] = ()
    # The input's number, or the literal.
    number: int | float = 0

    def walk(self) -> Iterator["Node"]:
        """In postfix order."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def inputs(self, word: str) -> set[int]:
        return {int(node.number) for node in self.walk() if node.word == word}


def literal_of(word: str) -> int | float | None:
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else None


def _as_float(node: Node) -> Node:
    return node if node.is_float else Node("float32", True, (node,))


def _as_truth(node: Node) -> Node:
    return Node("bool", False, (node,)) if node.is_float else node


def _applied(name: str, operands: list[Node]) -> Node:
    word = _WORDS[name]
    truths = len(operands) if word.takes == "truths" else int(name == "where")
    values = operands[truths:]
    on_floats = word.takes == "floats" or any(value.is_float for value in values)
    converted = (
        *map(_as_truth, operands[:truths]),
        *(map(_as_float, values) if on_floats else values),
    )
    return Node(name, on_floats if word.gives_float is None else word.gives_float, converted)


@lru_cache(maxsize=4096)
def parse(expression: str, are_floats: tuple[bool, ...]) -> Node:
    """`are_floats` has an entry for each input."""

    def malformed(problem: str) -> ValueError:
        return ValueError(f"the expression {expression!r} {problem}")

    def pop(word: str, count: int) -> list[Node]:
        if len(stack) < count:
            raise malformed(f"gives {word!r} only {len(stack)} of its {count} operands")
        return [stack.pop() for _ in range(count)][::-1]

    words, stack = expression.split(" "), list[Node]()
    if len(words) > MOST_WORDS:
        raise malformed(f"has {len(words)} words; the limit is {MOST_WORDS}")
    for word in words:
        if word in _WORDS:
            stack.append(_applied(word, pop(word, ARITY[word])))
        elif match := _INPUT.fullmatch(word):
            if (number := int(match[2])) >= len(are_floats):
                raise malformed(f"reads x{number}, which is not given")
            index = pop(word, int(match[1] == "take"))
            if index and index[0].is_float:
                raise malformed(f"gives {word!r} a float for its index")
            stack.append(Node(match[1], are_floats[number], tuple(index), number))
        elif (literal := literal_of(word)) is None:
            raise malformed(f"has the unknown word {word!r}")
        elif isinstance(literal, int) and not -(2**63) <= literal < 2**63:
            raise malformed(f"has the integer {word}, which no int64 can hold")
        else:
            stack.append(Node("literal", isinstance(literal, float), number=literal))
    if len(stack) != 1:
        raise malformed(f"leaves {len(stack)} values, and must leave one")
    if both := stack[0].inputs("x") & stack[0].inputs("take"):
        raise malformed(f"both loads x{min(both)} and takes from it")
    return stack[0]


def compute(word: str, *operands: Tensor) -> Tensor:
    """An operator's result, as torch types it."""
    return _WORDS[word].function(*operands)


def value_of(
    node: Node, operands: Sequence[Tensor], inputs: Sequence[Tensor], device: torch.device
) -> Tensor:
    """From the values of its operands."""
    if node.word == "literal":
        dtype = torch.float32 if node.is_float else torch.int64
        return torch.tensor(node.number, dtype=dtype, device=device)
    if node.word == "x":
        return held(inputs[int(node.number)])
    if node.word == "take":
        table = inputs[int(node.number)]
        index = operands[0].expand(table.shape[1:])
        is_known = (index >= 0) & (index < len(table))
        found = held(table.gather(0, index.where(is_known, 0)[None])[0])
        return found.where(is_known, torch.nan if node.is_float else 0)
    return held(compute(node.word, *operands))


def evaluate(node: Node, inputs: Sequence[Tensor], device: torch.device) -> Tensor:
    return value_of(
        node, [evaluate(each, inputs, device) for each in node.operands], inputs, device
    )
