"""A program repeats a list of operator calls on the same tensors.

Each call is resolved once, into an instruction. A `Replayer` turns instructions into a program.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.launch import Allocation, Plan, divide_up

_SCRATCH_ALIGNMENT = 256
# In the order of c10::MemoryFormat.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)

# Runs on the current stream, and does not wait. It keeps its tensors alive.
Program = Callable[[], None]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Call(NamedTuple):
    op: torch._ops.OpOverload
    # One for each in the schema, as a TorchDispatchMode sees them.
    arguments: tuple[Any, ...]
    # Where each tensor that it returns must end up; None for one that is not wanted.
    results: tuple[Tensor | None, ...]
    # Above 1, it is part of a step for so many sequences, each of which must get its bits alone.
    apart: int = 1

    def tensors(self) -> list[Tensor]:
        """Those among its arguments."""
        return tensors_in(self.arguments)

    def check(self) -> None:
        expected, given = len(self.op._schema.arguments), len(self.arguments)
        if given != expected:
            raise ValueError(f"{self.op.name()} takes {expected} arguments, but was given {given}")

    def check_results(self, made: Sequence[Tensor | Allocation]) -> None:
        if len(made) != len(self.results):
            raise RuntimeError(
                f"{self.op.name()} returns {len(made)} tensors, but has {len(self.results)} places"
            )
        for result, place in zip(made, self.results, strict=True):
            if place is not None and (result.shape, result.dtype) != (place.shape, place.dtype):
                raise RuntimeError(
                    f"{self.op.name()} returns {result.dtype} {list(result.shape)}, but its place "
                    f"is {place.dtype} {list(place.shape)}"
                )

    def run(self) -> None:
        pairs = list(zip(self.op._schema.arguments, self.arguments, strict=True))
        positional = [value for argument, value in pairs if not argument.kwarg_only]
        named = {argument.name: value for argument, value in pairs if argument.kwarg_only}
        made = tensors_in(self.op(*positional, **named))
        self.check_results(made)
        for result, place in zip(made, self.results, strict=True):
            if place is not None:
                place.copy_(result)


def _bytes_of(allocation: Allocation) -> int:
    return math.prod(allocation.shape) * allocation.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Launches:
    """A plan on its first operands. The others are scratch, which all of a program's share."""

    plan: Plan
    given: Sequence[Tensor]
    scratch: Sequence[Allocation]

    @cached_property
    def offsets(self) -> list[int]:
        """Where each piece of scratch starts, in bytes, and then where the last ends."""
        steps = (divide_up(_bytes_of(piece), _SCRATCH_ALIGNMENT) for piece in self.scratch)
        return [_SCRATCH_ALIGNMENT * step for step in accumulate(steps, initial=0)]

    def operands(self, buffer: Tensor | None) -> list[Tensor]:
        if buffer is None:
            buffer = self.given[0].new_empty(0, dtype=torch.uint8)
        pieces = (
            buffer[start : start + _bytes_of(piece)].view(piece.dtype).view(piece.shape)
            for piece, start in zip(self.scratch, self.offsets, strict=False)
        )
        return [*self.given, *pieces]


@dataclass(frozen=True, eq=False)
class Instruction:
    call: Call
    # Of kernels; one for an operator that stays a call.
    launches: int
    # Whether it is launches or one of our CPU kernels, and not a leftover.
    is_ours: bool
    # What the backend's replayer made of it.
    lowered: Any
    scratch_bytes: int = 0


def scratch_for(instructions: Sequence[Instruction], spare: Tensor | None = None) -> Tensor | None:
    """Bytes that serve them all, if any needs some. They are `spare`, if that is large enough."""
    most = max(instructions, key=attrgetter("scratch_bytes"), default=None)
    if most is None or most.scratch_bytes <= (0 if spare is None else len(spare)):
        return spare
    return most.call.tensors()[0].new_empty(most.scratch_bytes, dtype=torch.uint8)


class Replayer:
    """As it stands, this loops in Python. `launch` is a runtime's, if the backend has shaders."""

    def __init__(self, launch: Callable[[Plan, Sequence[Tensor]], None] | None = None) -> None:
        self._launch = launch

    def lower(self, work: Call | Launches) -> Any:
        """Whatever takes time belongs here, since programs are made often."""
        return work

    def program(self, instructions: Sequence[Instruction], scratch: Tensor | None) -> Program:
        steps = list[Program]()
        for work in (instruction.lowered for instruction in instructions):
            if isinstance(work, Call):
                steps.append(work.run)
            elif work.plan.launches:
                assert self._launch is not None
                steps.append(partial(self._launch, work.plan, work.operands(scratch)))
        return partial(run_in_order, steps)


def run_in_order(steps: Sequence[Callable[[], object]]) -> None:
    with torch.inference_mode(), ExitStack() as stack:
        # The calls were recorded below autocast, and have their casts among them.
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        for step in steps:
            step()


def _for_native_code(value: Any) -> Any:
    """torch converts a tuple whatever it holds, but for a memory format."""
    if isinstance(value, tuple | list):
        return tuple(map(_for_native_code, value))
    return _MEMORY_FORMATS.index(value) if isinstance(value, torch.memory_format) else value


class NativeReplayer(Replayer):
    """The loop of csrc/common/program.h. `ops` is the namespace in which a library has put it."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def lower(self, work: Call | Launches) -> Any:
        assert isinstance(work, Call)
        name, _, overload = work.op.name().partition(".")
        return self._ops.call(name, overload, *_for_native_code((work.arguments, work.results)))

    def _joined(self, parts: list[Any]) -> Program:
        return partial(self._ops.run.default, self._ops.program(parts))

    def program(self, instructions: Sequence[Instruction], scratch: Tensor | None) -> Program:
        return self._joined([instruction.lowered for instruction in instructions])
