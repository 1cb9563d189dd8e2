"""From Metal source to a shared library that the scheduler can run."""

import platform
from pathlib import Path

from tests.support.builds import kept

from . import toolchain
from .text_check import preprocess
from .translate import translate
from .tree_check import check_tree

# C++ for OpenCL, because it enforces address spaces. The generic one stays on, since structs
# cannot be copied without it, and the tree check keeps shaders from using it.
_LANGUAGE = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc"),
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64,+__opencl_c_generic_address_space"),
    *("-Xclang", "-cl-ext=+__cl_clang_function_pointers"),
    *("-cl-single-precision-constant", "-flax-vector-conversions=none", "-fsigned-char"),
    *("-isystem", str(toolchain.PACKAGE / "include")),
]
_DIAGNOSTICS = [
    # Metal 3.1 is based on C++14.
    *("-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c++23-extensions"),
    *("-Werror=return-type", "-Werror=unknown-attributes", "-Werror=array-bounds"),
]
_CODE = [
    *("-O1", "-fPIC", "-shared", "-nostdlib", "-Wl,-Bsymbolic", "-w"),
    # Shaders pun types through pointers, and get a fused multiply-add only by asking for one.
    *("-fno-strict-aliasing", "-ffp-contract=off"),
    # A float that was never written reads as NaN.
    "-ftrivial-auto-var-init=pattern",
    # The scheduler tells call sites apart by their return addresses.
    *("-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"),
    *(["-mf16c", "-mfma"] if platform.machine() == "x86_64" else []),
]
_SANITIZERS = [
    "-fsanitize=address,alignment,array-bounds,signed-integer-overflow,integer-divide-by-zero",
    *("-fno-sanitize-recover=all", "-fsanitize-address-use-after-return=never"),
    *("-fstrict-flex-arrays=3", "-gline-tables-only", "-gdwarf-4", "-fasynchronous-unwind-tables"),
    # Every access calls native/access_checks.cpp, even one that ASan could prove safe.
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0"),
    *("-mllvm", "-asan-memory-access-callback-prefix=metal_sim_"),
    *("-mllvm", "-asan-opt-same-temp=0"),
    # Instrumentation follows optimisation, which must not narrow a load or move it under a test.
    *("-mllvm", "-disable-vector-combine", "-mllvm", "-instcombine-code-sinking=false"),
]


def build_library(source: str, name: str, *, sanitize: bool, lane_layout: int = 0) -> Path:
    """The library for the kernel `name`, from the cache if it is there."""
    toolchain.require_tools()
    language = [*_LANGUAGE, f"-DMETAL_SIM_LANE_LAYOUT={lane_layout}"]
    facts = [toolchain.fingerprint(), source, name, lane_layout]

    def check(output):
        unit = translate(preprocessed(source), name)
        dump = ("-fsyntax-only", "-Xclang", "-ast-dump")
        check_tree(toolchain.clang(*language, *_DIAGNOSTICS, *dump, "-", stdin=unit))
        output.write_text(unit)

    def build(output):
        # Checked once, for the sanitized library and the plain one.
        unit = kept("kernel.clcpp", facts, check).read_text()
        # A sanitized kernel finds the scheduler in the driver that loads it.
        flags = _SANITIZERS if sanitize else ["-Wl,-rpath,$ORIGIN"]
        libraries = [toolchain.builtins_library()]
        libraries += [] if sanitize else [toolchain.scheduler_library()]
        inputs = ["-", "-x", "none", *libraries]
        toolchain.clang(*language, *_CODE, *flags, *inputs, "-o", output, stdin=unit)

    return kept("kernel.so", [*facts, sanitize], build)


def preprocessed(source: str) -> str:
    """What `preprocess` returns, from the cache if it is there."""
    facts = [toolchain.fingerprint(), source]
    return kept("kernel.ii", facts, lambda file: file.write_text(preprocess(source))).read_text()
