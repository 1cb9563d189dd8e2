"""Stands for `torch` in the build's child process, since a macOS wheel's code cannot be loaded.

Its submodules, cpp_extension among them, are the real ones of the wheel at $MACOS_TORCH.
"""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

__path__ = [os.environ["MACOS_TORCH"]]

cuda = xpu = SimpleNamespace(_is_compiled=lambda: False)
ops = SimpleNamespace(load_library=os.stat)
sys.modules["torch.monitor"] = SimpleNamespace(
    _WaitCounter=lambda _: SimpleNamespace(guard=nullcontext)
)
sys.modules["torch._utils_internal"] = SimpleNamespace(
    get_file_path=lambda *parts: os.path.join(os.path.dirname(__path__[0]), *parts)
)

# Changing sys.platform instead would mislead the standard library too.
_cpp_extension = import_module("torch.utils.cpp_extension")
_cpp_extension.IS_MACOS, _cpp_extension.IS_LINUX = True, False
