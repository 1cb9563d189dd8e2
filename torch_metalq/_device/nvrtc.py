"""The Metal shaders compiled for an NVIDIA GPU. This needs NVRTC, but no GPU."""

import re
from typing import Any

from .._base import disk_cache
from .._plan.launch import Kernel
from .._plan.source import inline_includes

_COMPATIBILITY_HEADERS = {
    "metal_stdlib": "compat/metal_stdlib.h",
    "metal_simdgroup_matrix": "compat/metal_simdgroup_matrix.h",
}
_POSITIONS = {
    "threadgroup_position_in_grid": "blockIdx.x",
    "thread_position_in_grid": "blockIdx.x * blockDim.x + threadIdx.x",
    "simdgroup_index_in_threadgroup": "threadIdx.x / 32",
    "thread_index_in_simdgroup": "threadIdx.x % 32",
}
HOPPER_CAPABILITY = (9, 0)
_MULTIPROCESSOR_REGISTERS = 65536
_ATTRIBUTE = re.compile(r" *\[\[(\w+)(?:\(\d+\))?\]\]")
# `threadgroup` also qualifies pointers; only on an array does it mean storage.
_THREADGROUP_ARRAY = re.compile(r"^( *)threadgroup(?= [\w:]+ \w+\[)", re.MULTILINE)


def cuda_source(kernel: Kernel, primitives: str, param_count: int) -> str:
    """The kernel's text, with an entry point that takes its buffers and then its numbers."""
    text = inline_includes(kernel, primitives, _COMPATIBILITY_HEADERS)
    attributes = _ATTRIBUTE.findall(text)
    buffers = [f"buffer{i}" for i in range(attributes.count("buffer") - 1)]
    parameters = [f"void* UNALIASED {name}" for name in buffers]
    arguments = [f"BoundBuffer{{{name}}}" for name in buffers]
    positions = [_POSITIONS[name] for name in attributes if name != "buffer"]
    body = _THREADGROUP_ARRAY.sub(r"\1__shared__", _ATTRIBUTE.sub("", text))
    # Told nothing, ptxas saves registers by issuing loads one at a time.
    bounds = f"{kernel.threads}, {_MULTIPROCESSOR_REGISTERS // kernel.registers // kernel.threads}"
    return (
        f"{body}\n"
        f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}(\n'
        f"    {', '.join(parameters)}, const BoundNumbers<{param_count}> numbers) {{\n"
        "  await_earlier_kernels(numbers.reads);\n"
        f"  {kernel.instance}({', '.join([*arguments, 'numbers.params', *positions])});\n"
        "}\n"
    )


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status != 0:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


def nvrtc_version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(checked(nvrtc.nvrtcVersion()))


def _compile(source: str, name: str, options: list[bytes]) -> bytes:
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {name}:\n{log[:-1].decode()}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))


def compile_cubin(source: str, name: str, capability: tuple[int, int]) -> bytes:
    """Machine code for a GPU of that compute capability, from the disk cache if it is there."""
    major, minor = capability
    # The suffix opens Hopper's own instructions, and all of its threadgroup memory.
    architecture = f"sm_{major}{minor}{'a' if capability == HOPPER_CAPABILITY else ''}"
    options = [b"-default-device", b"-std=c++17", f"-arch={architecture}".encode()]
    key = repr((source, options, nvrtc_version()))
    binary = disk_cache.load("cuda", key)
    if binary is None:
        binary = _compile(source, name, options)
        disk_cache.store("cuda", key, binary)
    return binary
