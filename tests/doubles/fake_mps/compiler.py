"""Stands in for Metal's compiler on both routes, with faults on request."""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from tests.doubles import simulator
from tests.doubles.simulator.compiler import preprocessed

from .native import native

# The simulator's limit. Apple's GPUs give up to 1024.
MOST_THREADS = 256

_PLAIN_NAME = re.compile(r"(?:\bkernel|\[\[kernel\]\])\s+void\s+(\w+)")
_HOST_NAME = re.compile(r"\[\[host_name\(([^)]*)\)\]\][^;]*?decltype\s*\(\s*(\w+)")


@dataclass(frozen=True)
class Kernel:
    handle: int
    most_threads: int


@dataclass(frozen=True, eq=False)
class _Fault:
    name_regex: str
    compile_error: str | None
    edit: Callable[[str], str] | None
    max_threads: int | None


_faults: list[_Fault] = []


@contextmanager
def inject(name_regex, *, compile_error=None, edit=None, max_threads=None):
    """Spoils the kernels compiled meanwhile, on any thread, in whose name the regex is found.

    They fail with the message `compile_error`, are built from `edit(source)`, or allow only
    `max_threads` threads a group. The bridge keeps what it has compiled, spoilt or not.
    """
    fault = _Fault(name_regex, compile_error, edit, max_threads)
    _faults.append(fault)
    try:
        yield
    finally:
        _faults.remove(fault)


def compile_source(source: str) -> dict[str, Kernel]:
    """Every kernel in the source, by name. Raises the simulator's CompileError."""
    native().fake_mps_count_compile()
    return {name: _compile_kernel(source, name) for name in _kernel_names(source)}


def _kernel_names(source: str) -> list[str]:
    text = preprocessed(source)
    instances = _HOST_NAME.findall(text)
    templates = {template for _, template in instances}
    plain = [name for name in _PLAIN_NAME.findall(text) if name not in templates]
    return plain + [re.sub(r'["\s]', "", literals) for literals, _ in instances]


def _compile_kernel(source: str, name: str) -> Kernel:
    most_threads = MOST_THREADS
    for fault in list(_faults):
        if not re.search(fault.name_regex, name):
            continue
        if fault.compile_error is not None:
            raise simulator.CompileError(fault.compile_error)
        if fault.edit is not None:
            source = fault.edit(source)
        if fault.max_threads is not None:
            most_threads = min(most_threads, fault.max_threads)
    library = os.fsencode(simulator.compile_kernel(source, name, sanitize=False).library)
    return Kernel(native().fake_mps_load_kernel(name.encode(), library, most_threads), most_threads)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
def compile_for_device(source: bytes, result: int) -> None:
    """Serves newLibraryWithSource, which holds no lock that a thread with the GIL waits for."""
    handles, message = [], None
    try:
        handles = [kernel.handle for kernel in compile_source(source.decode()).values()]
    except simulator.CompileError as error:
        message = str(error).encode()
    array = (ctypes.c_void_p * len(handles))(*handles)
    native().fake_mps_finish_compilation(result, array, len(handles), message)
