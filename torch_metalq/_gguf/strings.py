"""An array of strings that stays in its bytes until one is asked for."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import overload

from .layout import TEXT_ERRORS


class CompactStrings(Sequence[str]):
    """As objects, a vocabulary takes five times as much, and Python never gives all of it back."""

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
