"""Launches the shaders on torch's current CUDA stream."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from .._plan import APPLE, HOPPER, NVIDIA, Kernel, Launch, Plan, Profile
from .cuda_replay import note_launch
from .nvrtc import HOPPER_CAPABILITY, checked, compile_cubin, cuda_source, nvrtc_version
from .shader import ShaderBackend
from .vendor_matmul import VendorMatmulBackend

_MOST_ARGUMENTS = 64
# The NVIDIA primitives use tensor core instructions that came with Ampere.
_AMPERE = (8, 0)
# The first that can capture an early launch in a graph.
_EARLY_LAUNCH_DRIVER = 12030


class _Arguments(threading.local):
    """A launch's buffer addresses and then its parameters, and the driver's pointers to them."""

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

    def __enter__(self) -> None:
        checked(self._driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(self._driver.cuCtxPopCurrent())


class CudaRuntime:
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
        """Ahead of its first use, on any thread."""
        with self._context:
            self._function(launch)

    def _prepare(self, plan: Plan, stream: int) -> list[tuple[Launch, Any, Any]]:
        return [
            (launch, self._config(launch, stream), self._function(launch))
            for launch in plan.launches
        ]

    def launch(self, plan: Plan, operands: Sequence[torch.Tensor]) -> None:
        note_launch(self.launch, plan, operands)
        driver, arguments = self._driver, self._arguments
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        addresses = [operand.data_ptr() for operand in operands]
        with self._context:
            for launch, config, function in self._prepared(plan, stream):
                values = [*map(addresses.__getitem__, launch.operands), *launch.params]
                struct.pack_into(f"{len(values)}q", arguments.values, 0, *values)
                checked(driver.cuLaunchKernelEx(config, function, arguments.address, 0))


def profile_for(capability: tuple[int, int]) -> Profile:
    if capability == HOPPER_CAPABILITY:
        return HOPPER
    return NVIDIA if capability >= _AMPERE else APPLE


def cuda_backend(index: int, profile: Profile | None = None) -> ShaderBackend:
    """The backend for one GPU. With `profile=APPLE` it runs exactly the text that a Mac would."""
    if torch.version.hip:
        raise RuntimeError("this is a ROCm build of torch, and the shaders need NVRTC")
    try:
        nvrtc_version()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"NVRTC cannot be loaded ({error}); `pip install cuda-bindings` provides it"
        ) from error
    if profile is None:
        profile = profile_for(torch.cuda.get_device_capability(index))
    return VendorMatmulBackend("cuda", CudaRuntime(index, profile.primitives), profile)
