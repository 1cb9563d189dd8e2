"""A program as CUDA graphs.

The driver captures them. torch.cuda.CUDAGraph would also claim the default generator, which up to
torch 2.12 makes another thread's sampling fail during the capture.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.launch import Launch, Plan
from .nvrtc import checked
from .program import Call, Instruction, Launches, Program, Replayer, run_in_order

# The address and the bytes of each of a plan's packed matrices, besides experts.
Matrices = Sequence[tuple[int, int]]
# Puts a plan's launches on a stream, given its operands' addresses. The context must be current.
Enqueue = Callable[[Plan, Sequence[int], int, Matrices], None]


class _Addressed(NamedTuple):
    plan: Plan
    given: list[int]
    scratch_offsets: list[int]
    matrices: Matrices
    # Not the tensors, which may be given other storages.
    storages: list[torch.UntypedStorage]


class _Leftover(NamedTuple):
    call: Call
    is_captured: bool
    storages: list[torch.UntypedStorage]


class _SideStream:
    """A stream to capture on, and the memory in which captured leftovers work.

    cuBLAS keeps a workspace for each stream, so a program with leftovers keeps this to itself.
    """

    def __init__(self, driver: Any) -> None:
        # torch hands out each of its own streams again, and another user's work would be captured.
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = checked(driver.cuStreamCreate(flags))

    @cached_property
    def pool(self) -> torch.cuda.MemPool:
        """Unlike what is merely cached, its free memory stays through `empty_cache`."""
        return torch.cuda.MemPool()


# By GPU. None is ever freed, since freeing a pool would spoil any capture that is under way.
_idle_streams: dict[int, list[_SideStream]] = {}


class _Graph:
    def __init__(
        self, driver: Any, context: AbstractContextManager[None], index: int, captured: Any
    ) -> None:
        self._driver, self._context, self._index = driver, context, index
        self._executable = checked(driver.cuGraphInstantiate(captured, 0))
        weakref.finalize(self, _destroy, driver, context, self._executable).atexit = False

    def __call__(self) -> None:
        stream = self._driver.CUstream(torch._C._cuda_getCurrentRawStream(self._index))
        with self._context:
            checked(self._driver.cuGraphLaunch(self._executable, stream))


def _destroy(driver: Any, context: AbstractContextManager[None], executable: Any) -> None:
    # If it is still running, the driver frees it afterwards.
    with context:
        driver.cuGraphExecDestroy(executable)


@dataclass(eq=False)
class _Program:
    parts: list[Program]
    # The graphs know their memory only by address.
    instructions: Sequence[Instruction]
    scratch: Tensor | None

    def __call__(self) -> None:
        run_in_order(self.parts)


def _is_packed_matrix(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 2 and tensor.is_contiguous()


def _is_captured(instruction: Instruction) -> bool:
    return instruction.is_ours or instruction.lowered.is_captured


class GraphReplayer(Replayer):
    def __init__(
        self,
        driver: Any,
        context: AbstractContextManager[None],
        index: int,
        compile: Callable[[Launch], None],
        enqueue: Enqueue,
    ) -> None:
        self._driver, self._context, self._index = driver, context, index
        self._compile, self._enqueue = compile, enqueue
        self._idle = _idle_streams.setdefault(index, [])

    def lower(self, work: Call | Launches) -> _Addressed | _Leftover:
        if isinstance(work, Call):
            tensors = work.tensors() + [place for place in work.results if place is not None]
            storages = [tensor.untyped_storage() for tensor in tensors]
            return _Leftover(work, self._can_capture(work.op, tensors), storages)
        for launch in work.plan.launches:
            self._compile(launch)
        addresses = [tensor.data_ptr() for tensor in work.given]
        storages = [tensor.untyped_storage() for tensor in work.given]
        matrices = [(t.data_ptr(), t.nbytes) for t in work.given if _is_packed_matrix(t)]
        return _Addressed(work.plan, addresses, work.offsets[:-1], matrices, storages)

    def _can_capture(self, op: torch._ops.OpOverload, tensors: Sequence[Tensor]) -> bool:
        # Attention has this tag for its dropout, which inference does without.
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        # Work anywhere else would be done once, during the capture.
        is_here = all(tensor.get_device() == self._index for tensor in tensors)
        return is_here and not is_random and torch.Tag.cudagraph_unsafe not in op.tags

    def _take_stream(self) -> _SideStream:
        try:
            return self._idle.pop()
        except IndexError:
            return _SideStream(self._driver)

    def _capture(self, run: Sequence[Instruction], side: _SideStream, scratch: int) -> _Graph:
        driver, stream, steps = self._driver, int(side.handle), list[Program]()
        for work in (instruction.lowered for instruction in run):
            if isinstance(work, _Leftover):
                steps.append(work.call.run)
            else:
                addresses = work.given + [scratch + offset for offset in work.scratch_offsets]
                steps.append(partial(self._enqueue, work.plan, addresses, stream, work.matrices))
        with ExitStack() as stack:
            if not all(instruction.is_ours for instruction in run):
                # A thread's first use of cuBLAS creates its handle, which must not be captured.
                torch.cuda.current_blas_handle()
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream)))
                stack.enter_context(torch.cuda.use_mem_pool(side.pool))
            # A stricter mode would spoil the capture if the garbage collector freed another graph.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(driver.cuStreamBeginCapture(side.handle, mode))
            try:
                run_in_order(steps)
            finally:
                ended = driver.cuStreamEndCapture(side.handle)
                if ended[0] == 0:
                    stack.callback(driver.cuGraphDestroy, ended[1])
            return _Graph(driver, self._context, self._index, checked(ended))

    def program(self, instructions: Sequence[Instruction], scratch: Tensor | None) -> Program:
        parts, address = list[Program](), 0 if scratch is None else scratch.data_ptr()
        program = _Program(parts, list(instructions), scratch)
        with torch.cuda.device(self._index), self._context, ExitStack() as stack:
            side = self._take_stream()
            stack.callback(self._idle.append, side)
            for is_captured, run in groupby(instructions, _is_captured):
                if is_captured:
                    parts.append(self._capture(list(run), side, address))
                else:
                    parts += (instruction.call.run for instruction in run)
            if any(_is_captured(each) and not each.is_ours for each in instructions):
                weakref.finalize(program, stack.pop_all().close).atexit = False
        return program
