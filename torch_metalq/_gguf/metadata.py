"""A file's metadata, with each value checked as it is read."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar, overload

import numpy as np

from .layout import TEXT_ERRORS, GgufError, quote

T = TypeVar("T")

_LARGEST_COUNT = 2**32 - 1
_LARGEST_NUMBER = float(np.finfo(np.float32).max)


class CompactStrings(Sequence[str]):
    """Strings that stay in their bytes until one is asked for.

    As objects, a vocabulary takes five times as much, and Python never gives all of it back.
    """

    def __init__(self, encoded: Iterable[bytes]) -> None:
        self._data, self._bounds = bytearray(), array("I", [0])
        for item in encoded:
            self._data += item
            self._bounds.append(len(self._data))

    def _decode(self, start: int, end: int) -> str:
        return self._data[start:end].decode("utf-8", TEXT_ERRORS)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        return (self._decode(start, end) for start, end in pairwise(self._bounds))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return self._decode(self._bounds[place], self._bounds[place + 1])

    def __repr__(self) -> str:
        return f"a list of {len(self):,} strings"


@dataclass(frozen=True)
class Metadata:
    """The keys under one prefix. A key that is read without a default must be there."""

    values: Mapping[str, Any]
    prefix: str

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self.values

    def name(self, key: str) -> str:
        return f"{self.prefix}.{key}"

    def peek(self, key: str) -> Any:
        """Unchecked, and None if it is absent."""
        return self.values.get(self.name(key))

    def _read(self, key: str, default: Any, expected: str, fits: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise GgufError(f"its metadata lacks {self.name(key)}")
            return default
        if not fits(value := self.peek(key)):
            raise GgufError(f"{self.name(key)} should be {expected}, but is {quote(value)}")
        return value

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_COUNT
    ) -> int:
        expected = f"a whole number from {least} to {most}"
        return int(
            self._read(key, default, expected, lambda v: type(v) is int and least <= v <= most)
        )

    def number(self, key: str, default: float | None = None) -> float:
        value = self._read(
            key,
            default,
            "a positive number",
            lambda v: type(v) in (int, float) and 0 < v <= _LARGEST_NUMBER,
        )
        return shortest_float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._read(key, default, "true or false", lambda v: type(v) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._read(key, default, "a string", lambda v: type(v) is str))

    def strings(self, key: str) -> Sequence[str]:
        """Compact ones stay so."""
        value = self.peek(key)
        return value if isinstance(value, CompactStrings) else self.items(key, str)

    def items(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        def fits(value: Any) -> bool:
            kinds = {int, float} if kind is float else {kind}
            is_list = isinstance(value, list) and length in (None, len(value))
            return is_list and set(map(type, value)) <= kinds

        size = "" if length is None else f"{length} "
        return list(self._read(key, None, f"a list of {size}values of type {kind.__name__}", fits))


def shortest_float(value: float) -> float:
    """1e-05 for the float32 9.99999974e-06, which is what the model's own config held."""
    return float(str(np.float32(value)))
