"""What a recording is: operators on views of numbered buffers, with no tensors of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage


class Ref(NamedTuple):
    """A view of a buffer. A dimension of size 1 has stride 0, so that equal views compare equal."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, buffer: int, tensor: Tensor) -> "Ref":
        start = cls(buffer, tensor.dtype, (), (), int(tensor.storage_offset()))
        return start.strided(tensor.shape, tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self == self.viewed(self.shape)

    def strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Ref":
        steps = tuple([step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)])
        return Ref(self.buffer, self.dtype, tuple(shape), steps, self.offset)

    def viewed(self, shape: Sequence[int]) -> "Ref":
        """Dense, from the same first element."""
        return self.strided(shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])

    def broadcast(self, shape: tuple[int, ...]) -> "Ref":
        missing = (0,) * (len(shape) - len(self.shape))
        return Ref(self.buffer, self.dtype, shape, missing + self.strides, self.offset)

    def narrow(self, dim: int, start: int, size: int) -> "Ref":
        shape = list(self.shape)
        shape[dim] = size
        moved = self._replace(offset=self.offset + start * self.strides[dim])
        return moved.strided(shape, self.strides)

    def permute(self, dims: Sequence[int]) -> "Ref":
        """Dimensions that are left out are taken at their first index."""
        return self.strided([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def unsqueeze(self, dim: int) -> "Ref":
        shape, strides = self.shape, self.strides
        return self.strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def adjoined(self, second: "Ref") -> "Ref | None":
        """The view whose rows are this one's and then `second`'s, if there is one."""
        widths = self.shape[-1], second.shape[-1]
        both = self.strided((*self.shape[:-1], sum(widths)), (*self.strides[:-1], 1))
        is_same = (both.narrow(-1, 0, widths[0]), both.narrow(-1, *widths)) == (self, second)
        return both if is_same else None

    def through(self, whole: "Ref", view: "Ref") -> "Ref | None":
        """This, which has the shape of `whole`, indexed as `view` indexes `whole`.

        `whole` fills its buffer. None if strides cannot express the result.
        """
        if view == whole:
            return self
        if view.dtype != whole.dtype:
            return None
        # From the innermost out: the stride in `whole`, the size, and the stride here.
        axes: list[list[int]] = []
        for step, size, own in sorted(zip(whole.strides, whole.shape, self.strides, strict=True)):
            if axes and (step, own) == (axes[-1][0] * axes[-1][1], axes[-1][2] * axes[-1][1]):
                axes[-1][1] *= size
            elif size > 1:
                axes.append([step, size, own])
        reach = [view.offset // step % size for step, size, _ in axes]
        offset = self.offset + sum(i * own for i, (_, _, own) in zip(reach, axes, strict=True))
        strides = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            axis = sum(step <= stride for step, _, _ in axes) - 1
            if axis < 0:
                strides.append(0)
                continue
            steps, rest = divmod(stride, axes[axis][0])
            reach[axis] += (size - 1) * steps
            if rest or reach[axis] >= axes[axis][1]:
                return None
            strides.append(steps * axes[axis][2])
        return Ref(self.buffer, self.dtype, view.shape, tuple(strides), offset)

    def on(self, storage: UntypedStorage, first_byte: int = 0) -> Tensor:
        strides, inner = list(self.strides), 1
        for dim in reversed(range(len(strides))):
            # BLAS and SDPA look at a stride even where the size is 1.
            strides[dim] = strides[dim] if self.shape[dim] > 1 else inner
            inner = max(inner, strides[dim] * self.shape[dim])
        offset = self.offset + first_byte // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, self.shape, strides)


@dataclass
class Buffer:
    """With neither a storage nor a slot it is a temporary, which lives in the arena."""

    nbytes: int
    # Of what outlives a step: a weight, or a constant that the step made from nothing.
    storage: UntypedStorage | None = None
    is_constant: bool = False
    # The index of a tensor of the state, for which each run is given its own.
    slot: int | None = None

    @property
    def is_temporary(self) -> bool:
        return self.storage is None and self.slot is None


@dataclass(eq=False)
class Node:
    op: Any
    # By name, with views in place of tensors.
    args: dict[str, Any]
    # The new buffers that it fills, one for each tensor that it returns; None for any other.
    results: tuple[Ref | None, ...]
    writes: tuple[Ref, ...] = ()
    # Nodes run in the order of this.
    place: tuple[int, float] = (0, math.inf)

    @classmethod
    def call(cls, op: Any, result: Ref | None, /, **args: Any) -> "Node":
        named, written = bind_arguments(op, (), args)
        return cls(op, named, (result,), tuple(refs_in([named[name] for name in written])))

    @property
    def result(self) -> Ref:
        first = self.results[0]
        assert first is not None
        return first

    @property
    def reads(self) -> list[Ref]:
        return list(refs_in(list(self.args.values())))

    @property
    def outputs(self) -> list[Ref]:
        return [*filter(None, self.results), *self.writes]

    def mapped(self, change: Callable[[Ref], Any]) -> "Node":
        args = {name: map_refs(value, change) for name, value in self.args.items()}
        results, writes = map_refs(self.results, change), map_refs(self.writes, change)
        return Node(self.op, args, results, writes, self.place)


@dataclass
class Tape:
    device: torch.device
    buffers: list[Buffer]
    nodes: list[Node]
    output: Ref
    # Each tensor of the state, whole. Its buffer's number is its slot's.
    state: list[Ref]
    # What the step read on the host, with the values that it found.
    host_reads: list[tuple[Node, Any]]


def refs_in(value: Any) -> Iterator[Ref]:
    if type(value) is Ref:
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if type(item) is Ref:
                yield item
            elif isinstance(item, tuple | list):
                yield from refs_in(item)


def map_refs(value: Any, change: Callable[[Ref], Any]) -> Any:
    if type(value) is Ref:
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([map_refs(item, change) for item in value])
    return value


@cache
def _schema_of(op: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    arguments = op._schema.arguments
    written = (a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)
    return {a.name: a.default_value for a in arguments}, tuple(written)


def bind_arguments(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Every argument by name, in the schema's order; and the names of those that it writes."""
    defaults, written = _schema_of(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs, written
