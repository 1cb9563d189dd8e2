"""Runs Metal shaders on the CPU, and refuses what Apple's compiler or GPU might.

text_check, translate, tree_check, compiler   source to a kernel library, through clang
include/                                      the stand-in for <metal_stdlib>
native/scheduler.h                            runs a library, one fiber to a thread
pipeline, views, child, native/driver.cpp     runs it on tensors, in a sanitized process
"""

from .errors import CompileError, KernelFault, MissingToolError
from .pipeline import Pipeline, compile_kernel
from .toolchain import missing_tools, scheduler_library

__all__ = [
    "CompileError",
    "KernelFault",
    "MissingToolError",
    "Pipeline",
    "compile_kernel",
    "missing_tools",
    "scheduler_library",
]
