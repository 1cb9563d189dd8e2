"""Gives this process's torch the fake device."""

from functools import cache
from pathlib import Path

import torch

from tests.doubles import simulator
from torch_metalq._base import native_libraries
from torch_metalq._base.native_build import NativeLibrary

from .build import bridge_library, missing_tools
from .compiler import compile_for_device
from .native import native
from .shader_library import ShaderLibrary


@cache
def install() -> None:
    """Cannot be undone, so it belongs in a child process, and before any backward pass there."""
    if missing := missing_tools():
        raise simulator.MissingToolError(f"the fake MPS device needs {' and '.join(missing)}")
    if torch.backends.mps.is_built():
        raise RuntimeError("this torch has an MPS backend of its own")
    native().fake_mps_set_compiler(compile_for_device)
    # What only a build for macOS defines. Torch's Python above these runs as it is.
    torch._C._has_mps = True
    torch._C._mps_compileShader = ShaderLibrary
    torch._C._mps_get_name = lambda: "Fake Metal device"
    torch._C._mps_get_core_count = lambda: 1
    torch.backends.mps.is_available.cache_clear()
    native_libraries.load_library = _load_linux_build


def _load_linux_build(library: NativeLibrary) -> Path:
    path = bridge_library(library)
    torch.ops.load_library(str(path))
    return path
