"""An "mps" device for torch on Linux, on which the product's bridge runs unmodified.

include/                   the few declarations of Apple's frameworks that the bridge needs
metal/                     those frameworks and torch's stream; kernels run in the simulator
aten/                      "mps" tensors, with the CPU behind every ATen op
build, native              building and loading all that
compiler, shader_library   compiling shaders, and torch.mps.compile_shader
installation, probes       switching the device on, and watching it
child                      a process in which tests can do so
"""

from .build import missing_tools
from .child import abort_message, on_fake_device
from .compiler import inject
from .installation import install
from .probes import OUT_OF_MEMORY, TIMEOUT, Counters, aborting, counters, kernels_off, peek

__all__ = [
    "OUT_OF_MEMORY",
    "TIMEOUT",
    "Counters",
    "abort_message",
    "aborting",
    "counters",
    "inject",
    "install",
    "kernels_off",
    "missing_tools",
    "on_fake_device",
    "peek",
]
