"""A step for any number of tokens, from recordings of two small numbers.

Every size, stride and offset in a transformer's step is a whole multiple of the token count plus a
constant, so two recordings give them all. Recording and checking hundreds of tokens would take as
long as several prompts.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .comparing import contents
from .recorder import UnrecordableError
from .step import Lowered, Step, lowered
from .tape import Node, Ref, Tape

_UNLIKE = "its steps for two numbers of tokens differ in more than their sizes"


@dataclass(frozen=True)
class _Line:
    start: int
    slope: int


@dataclass(frozen=True, eq=False)
class _Growing:
    """A view, a tuple or a list with a line somewhere in it."""

    kind: type
    items: list[Any]


class _Fit:
    """Joins the two lowerings into one, which has lines in place of the numbers that differ."""

    def __init__(self, counts: tuple[int, int], first: Lowered, second: Lowered) -> None:
        self._counts, self._first, self._second = counts, first, second
        self.sizes: dict[int, _Line] = {}
        self.most_tokens = sys.maxsize
        self._partners: dict[int, int] = {}
        self._views: dict[tuple[Ref, Ref], Any] = {}

    def _line(self, one: int, other: int) -> _Line:
        fewer, more = self._counts
        slope, rest = divmod(other - one, more - fewer)
        if rest or one * other < 0:
            raise UnrecordableError(_UNLIKE)
        start = one - slope * fewer
        # What shrinks, such as the padding up to a block of Mamba-2's scan, must not pass zero.
        if abs(other) < abs(one):
            self.most_tokens = min(self.most_tokens, abs(start) // abs(slope))
        return _Line(start, slope)

    def _pair_buffers(self, number: int, partner: int) -> None:
        one, other = self._first.buffers[number], self._second.buffers[partner]
        if number in self._partners:
            is_alike = self._partners[number] == partner
        elif one.is_constant:
            is_alike = other.is_constant and contents(one) == contents(other)
        else:
            is_alike = one.slot == other.slot and one.storage is other.storage
            if is_alike and one.is_temporary:
                self.sizes[number] = self._line(one.nbytes, other.nbytes)
        if not is_alike:
            raise UnrecordableError(_UNLIKE)
        self._partners[number] = partner

    def _view(self, one: Ref, other: Ref, is_ours: bool) -> Any:
        self._pair_buffers(one.buffer, other.buffer)
        slot = self._first.buffers[one.buffer].slot
        # Our operators take a cache of any size.
        if is_ours and slot is not None and one == self._first.state[slot]:
            if other != self._second.state[slot]:
                raise UnrecordableError(_UNLIKE)
            return one
        if (one, other) not in self._views:
            fields = self.value(tuple(one), (one.buffer, *other[1:]), is_ours)
            is_fixed = not isinstance(fields, _Growing)
            self._views[one, other] = one if is_fixed else _Growing(Ref, fields.items)
        return self._views[one, other]

    def value(self, one: Any, other: Any, is_ours: bool) -> Any:
        if (kind := type(one)) is not type(other):
            raise UnrecordableError(_UNLIKE)
        if kind is Ref:
            return self._view(one, other, is_ours)
        if kind in (tuple, list) and len(one) == len(other):
            items = [self.value(*pair, is_ours) for pair in zip(one, other, strict=True)]
            grows = any(isinstance(item, _Line | _Growing) for item in items)
            return _Growing(kind, items) if grows else one
        if one is other or one == other:
            return one
        if kind is not int:
            raise UnrecordableError(_UNLIKE)
        return self._line(one, other)

    def node(self, one: Node, other: Node) -> Any:
        if one.op is not other.op:
            raise UnrecordableError(f"{_UNLIKE}, first at {one.op}")
        parts = ((list(node.args.values()), node.results, node.writes) for node in (one, other))
        return self.value(next(parts), next(parts), one.op.namespace == "metalq")


def _at(value: Any, tokens: int, made: dict[_Growing, Any]) -> Any:
    if type(value) is _Line:
        return value.start + value.slope * tokens
    if type(value) is not _Growing:
        return value
    if value not in made:
        items = [_at(item, tokens, made) for item in value.items]
        made[value] = Ref(*items) if value.kind is Ref else value.kind(items)
    return made[value]


class ElasticStep(Step):
    """It can be bound for any number of tokens from 2 to `most_tokens`."""

    def __init__(self, tapes: dict[int, Tape], lower: Callable[[Tape], Lowered] = lowered) -> None:
        """The two tapes, by their tokens in rising order. Raises UnrecordableError."""
        (fewer, tape), (more, longer) = tapes.items()
        if tape.host_reads or longer.host_reads:
            raise UnrecordableError("it reads the cache's length on the host")
        first, second = lower(tape), lower(longer)
        if len(first.nodes) != len(second.nodes):
            raise UnrecordableError(_UNLIKE)
        fit = _Fit((fewer, more), first, second)
        self._parts = list(map(fit.node, first.nodes, second.nodes))
        self._output = fit.value(first.output, second.output, False)
        self._sizes, self.most_tokens = fit.sizes, fit.most_tokens
        self._adopt(first, tape.device)

    def _lowered_for(self, tokens: int) -> Lowered:
        if not 2 <= tokens <= self.most_tokens:
            raise ValueError(f"this step takes from 2 to {self.most_tokens} tokens, not {tokens}")
        first, made = self._lowered, dict[_Growing, Any]()
        nodes = []
        for node, parts in zip(first.nodes, self._parts, strict=True):
            values, results, writes = _at(parts, tokens, made)
            nodes.append(Node(node.op, dict(zip(node.args, values, strict=True)), results, writes))
        buffers = list(first.buffers)
        for number, size in self._sizes.items():
            buffers[number] = replace(buffers[number], nbytes=_at(size, tokens, made))
        return first._replace(nodes=nodes, buffers=buffers, output=_at(self._output, tokens, made))
