"""What torch.mps.compile_shader returns. It takes the same arguments and raises the same types."""

import ctypes
import math
import struct

import torch

from tests.doubles import simulator

from .compiler import Kernel, compile_source
from .native import native

_Size = ctypes.c_ulong * 3


class _Argument(ctypes.Structure):
    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("offset", ctypes.c_ulong),
        ("inline_bytes", ctypes.c_char_p),
        ("inline_length", ctypes.c_ulong),
    )


class ShaderLibrary:
    def __init__(self, source: str):
        try:
            self._kernels = compile_source(source)
        except simulator.CompileError as error:
            raise SyntaxError(str(error)) from None

    def __dir__(self):
        return list(self._kernels)

    def __getattr__(self, name: str):
        # As in torch, which makes hasattr raise too.
        if name not in self._kernels:
            raise RuntimeError(f"the library has no function named {name}")
        return ShaderKernel(self._kernels[name])


class ShaderKernel:
    thread_execution_width = 32
    # The simulator learns the true figure only by running the kernel.
    static_thread_group_memory_length = 0

    def __init__(self, kernel: Kernel):
        self.max_threads_per_threadgroup = kernel.most_threads
        self._pipeline = native().fake_mps_new_pipeline(kernel.handle)

    def __call__(self, *arguments, threads=None, group_size=None) -> None:
        bound = (_Argument * len(arguments))(*map(_bind, arguments))
        if threads is None:
            threads = next((a.numel() for a in arguments if isinstance(a, torch.Tensor)), ())
        total = _axes(threads)
        most = self.max_threads_per_threadgroup
        if group_size is None:
            group_size = min(total[0], most) if len(total) == 1 else [most, 1, 1][: len(total)]
        group = _axes(group_size)
        if len(group) != len(total):
            raise RuntimeError("threads and group_size differ in their number of axes")
        if math.prod(group) > most:
            raise ValueError(f"a threadgroup of this kernel holds at most {most} threads")
        if any(size == 0 or count % size for count, size in zip(total, group, strict=True)):
            raise AssertionError("the simulator runs only whole threadgroups")
        groups = [count // size for count, size in zip(total, group, strict=True)]
        sizes = [_Size(*[*axes, 1, 1][:3]) for axes in (groups, group)]
        native().fake_mps_call_shader(self._pipeline, bound, len(arguments), *sizes)


def _axes(extent) -> list[int]:
    axes = [extent] if isinstance(extent, int) else list(extent)
    if not 1 <= len(axes) <= 3:
        raise RuntimeError("a grid has one to three axes")
    return axes


def _bind(argument) -> _Argument:
    if not isinstance(argument, torch.Tensor):
        inline = _pack(argument if isinstance(argument, list | tuple) else [argument])
    elif argument.is_mps:
        offset = argument.storage_offset() * argument.element_size()
        return _Argument(buffer=argument.untyped_storage().data_ptr(), offset=offset)
    elif argument.dim() == 0:
        inline = bytes(argument.reshape(1).view(torch.uint8).tolist())
    else:
        raise RuntimeError(f"a kernel was given a tensor on {argument.device}")
    return _Argument(inline_bytes=inline, inline_length=len(inline))


def _pack(numbers) -> bytes:
    """The first number decides: ints become int64s, and floats become float32s."""
    if not numbers or not isinstance(numbers[0], int | float):
        raise RuntimeError(f"a kernel cannot take {numbers!r}")
    try:
        return struct.pack(f"{len(numbers)}{'q' if isinstance(numbers[0], int) else 'f'}", *numbers)
    except struct.error as error:
        raise RuntimeError(f"a kernel cannot take {numbers!r}: {error}") from None
