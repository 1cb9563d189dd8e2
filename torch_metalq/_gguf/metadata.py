"""A file's metadata, each value of which is checked as it is used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from .layout import GgufError, quote
from .values import CompactStrings

T = TypeVar("T")

_LARGEST_COUNT = 2**32 - 1
_LARGEST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Metadata:
    """The keys under one prefix. A key that is read without a default must be there."""

    values: Mapping[str, Any]
    prefix: str
    _asked: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self.values

    def name(self, key: str) -> str:
        return f"{self.prefix}.{key}"

    def peek(self, key: str) -> Any:
        """Unchecked, and None if it is absent."""
        self._asked.add(key)
        return self.values.get(self.name(key))

    def unread(self) -> dict[str, Any]:
        """The values that nothing has asked this object for."""
        start = self.name("")
        own = {k.removeprefix(start): v for k, v in self.values.items() if k.startswith(start)}
        return {key: value for key, value in own.items() if key not in self._asked}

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

    def layer_count(
        self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_COUNT
    ) -> int:
        """A count that may be listed for each layer, so long as all the layers agree."""
        listed = self.peek(key)
        if not isinstance(listed, list):
            return self.count(key, default, least, most)
        listed = self.items(key, int, self.count("block_count"))
        if len(set(listed)) > 1:
            raise GgufError(
                f"{self.name(key)} should be the same for every layer, but is {quote(listed)}"
            )
        return Metadata({self.name(key): listed[0]}, self.prefix).count(key, None, least, most)

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        def fits(value: Any) -> bool:
            is_number = type(value) in (int, float)
            return is_number and (0 < value <= _LARGEST_NUMBER or (may_be_zero and value == 0))

        return shortest_float(self._read(key, default, "a positive number", fits))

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
