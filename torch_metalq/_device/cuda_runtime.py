"""Launches the shaders on torch's current CUDA stream.

A repeated call skips its checks and planning, as csrc/mps/replay.cpp lets it on MPS. The first call
with given shapes goes to the op's kernel. If that made one launch call, on the op's own tensors and
some new ones, and returned the first new one, it is remembered. So is a shortcut that it offers.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.launch import Kernel, Launch, Plan
from .._plan.operands import WIDE_LOAD_BYTES
from .cuda_graphs import GraphReplayer, Matrices
from .nvrtc import HOPPER_CAPABILITY, checked, compile_cubin, cuda_source
from .program import Replayer

_MOST_ARGUMENTS = 128
# The first that can capture an early launch in a graph.
_EARLY_LAUNCH_DRIVER = 12030
# Each prompt length brings new shapes, so the memory of them must be bounded.
_MOST_REPLAYS = 4096

# As in FirstReads of shaders/compat/metal_stdlib.h, and what memory delivers while a kernel waits.
_FIRST_MATRICES, _FIRST_BYTES = 3, 3_000_000
_NO_READS = (0,) * 2 * _FIRST_MATRICES

_AS_IT_IS = nullcontext()

_Launch = Callable[[Plan, Sequence[Tensor]], None]
# From an op's tensors to its result.
Shortcut = Callable[..., Tensor]


def first_reads(matrices: Matrices, groups: int) -> tuple[int, ...]:
    """The same share of each matrix, in aligned pieces that all lie within it."""
    matrices = [(at, size) for at, size in matrices if at % WIDE_LOAD_BYTES == 0][:_FIRST_MATRICES]
    total = max(_FIRST_BYTES, sum(size for _, size in matrices))
    unit = total * groups * WIDE_LOAD_BYTES
    pairs = ((at, size * _FIRST_BYTES // unit * WIDE_LOAD_BYTES) for at, size in matrices)
    return (*chain.from_iterable(pairs), *_NO_READS)[: len(_NO_READS)]


class _Arguments(threading.local):
    """A launch's buffer addresses and then its numbers, and the driver's pointers to them."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * _MOST_ARGUMENTS)(
            *range(start, start + ctypes.sizeof(self.values), 8)
        )
        self.address = ctypes.addressof(self._pointers)


class _PrimaryContext:
    """Makes a GPU's context current. A thread may have another GPU's, or none yet."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver = driver
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))

    def is_current(self) -> bool:
        return int(checked(self._driver.cuCtxGetCurrent())) == int(self._handle)

    def __enter__(self) -> None:
        checked(self._driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(self._driver.cuCtxPopCurrent())


class CudaRuntime:
    compiles_on_any_thread = True

    def __init__(self, index: int, primitives: str) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._index = index
        self._primitives = primitives
        self._capability = torch.cuda.get_device_capability(index)
        self._context = _PrimaryContext(driver, index)
        # See await_earlier_kernels in shaders/compat/metal_stdlib.h.
        self._launches_early = (
            self._capability >= HOPPER_CAPABILITY
            and checked(driver.cuDriverGetVersion()) >= _EARLY_LAUNCH_DRIVER
        )
        self._functions: dict[Kernel, Any] = {}
        self._arguments = _Arguments()
        self._prepared = lru_cache(maxsize=4096)(self._prepare)
        self.replayer: Replayer = GraphReplayer(
            driver, self._context, index, self.compile, self._enqueue
        )

    def _function(self, launch: Launch) -> Any:
        kernel = launch.kernel
        function = self._functions.get(kernel)
        if function is None:
            source = cuda_source(kernel, self._primitives, len(launch.params))
            binary = compile_cubin(source, kernel.name, self._capability)
            module = checked(self._driver.cuModuleLoadData(binary))
            function = checked(self._driver.cuModuleGetFunction(module, kernel.name.encode()))
            self._functions[kernel] = function
        return function

    def _config(self, launch: Launch, stream: int) -> Any:
        driver = self._driver
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX = launch.groups, launch.kernel.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = driver.CUstream(stream)
        if self._launches_early:
            early, names = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return config

    def compile(self, launch: Launch) -> None:
        with self._context:
            self._function(launch)

    def _prepare(self, plan: Plan, stream: int) -> list[tuple[Launch, Any, Any]]:
        return [
            (launch, self._config(launch, stream), self._function(launch))
            for launch in plan.launches
        ]

    def _enqueue(
        self, plan: Plan, addresses: Sequence[int], stream: int, matrices: Matrices = ()
    ) -> None:
        driver, arguments = self._driver, self._arguments
        for launch, config, function in self._prepared(plan, stream):
            reads_ahead = matrices and launch.kernel.family.endswith("qmv")
            reads = first_reads(matrices, launch.groups) if reads_ahead else _NO_READS
            values = [*map(addresses.__getitem__, launch.operands), *reads, *launch.params]
            struct.pack_into(f"{len(values)}q", arguments.values, 0, *values)
            checked(driver.cuLaunchKernelEx(config, function, arguments.address, 0))

    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        note_launch(self.launch, plan, operands)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with _AS_IT_IS if self._context.is_current() else self._context:
            self._enqueue(plan, [operand.data_ptr() for operand in operands], stream)


class _Launched(NamedTuple):
    launch: _Launch
    plan: Plan
    operands: Sequence[Tensor]


class _Notes(NamedTuple):
    launches: list[_Launched]
    shortcuts: list[Shortcut]


class _Recording(threading.local):
    notes: _Notes | None = None


_recording = _Recording()


def note_launch(launch: _Launch, plan: Plan, operands: Sequence[Tensor]) -> None:
    if _recording.notes is not None:
        _recording.notes.launches.append(_Launched(launch, plan, operands))


def note_shortcut(shortcut: Shortcut) -> None:
    """It does all the work of the present call, for any tensors laid out as this call's are."""
    if _recording.notes is not None:
        _recording.notes.shortcuts.append(shortcut)


def _launch_again(launch: _Launch, plan: Plan, *inputs: Tensor) -> Tensor:
    made = [inputs[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
    launch(plan, [*inputs, *made])
    return made[0]


def _record(
    kernel: Callable[..., Tensor], arguments: Sequence[Any], inputs: list[Tensor]
) -> tuple[Tensor, Shortcut | None]:
    outer, notes = _recording.notes, _Notes([], [])
    _recording.notes = notes
    try:
        result = kernel(*arguments)
    finally:
        _recording.notes = outer
    if notes.shortcuts or len(notes.launches) != 1:
        return result, next(iter(notes.shortcuts), None)
    launch, plan, used = notes.launches[0]
    is_whole = len(used) == len(inputs) + len(plan.allocations) and all(
        a is b for a, b in zip([*inputs, result], used, strict=False)
    )
    return result, partial(_launch_again, launch, plan) if is_whole else None


def replaying(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    replays: dict[tuple[Any, ...], Shortcut] = {}

    def run(*arguments: Any) -> Tensor:
        inputs, facts = [], []
        for argument in arguments:
            if isinstance(argument, Tensor):
                inputs.append(argument)
                place = (argument.get_device(), argument.data_ptr() % WIDE_LOAD_BYTES)
                argument = (argument.shape, argument.stride(), argument.dtype, place)
            facts.append(argument)
        if replay := replays.get(signature := tuple(facts)):
            return replay(*inputs)

        result, replay = _record(kernel, arguments, inputs)
        if replay:
            if len(replays) >= _MOST_REPLAYS:
                replays.clear()
            replays[signature] = replay
        return result

    return run
