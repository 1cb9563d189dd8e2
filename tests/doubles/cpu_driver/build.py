"""Builds the driver for each instruction set that can run or be emulated here, and starts it."""

import platform
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.builds import kept, version_of
from tests.support.tools import require_tool
from torch_metalq._base.native_libraries import supported_isas
from torch_metalq._formats.native import cpu_library

from .client import Driver

_SOURCE = Path(__file__).with_name("driver.cpp")


@dataclass(frozen=True)
class Target:
    isa: str
    compiler: str = "c++"
    flags: tuple[str, ...] = ()
    emulated_cpu: str | None = None


def targets():
    native = supported_isas()
    found = {isa: Target(isa) for isa in native}
    sanitize = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    found["sanitized"] = Target(native[0], flags=sanitize)
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        gcc = "aarch64-linux-gnu-g++"
        # A Cortex-A53 has no dot-product instruction, so one that slips in is fatal.
        found["neon"] = Target("neon", gcc, ("-static",), "cortex-a53")
        found["neon_dotprod"] = Target("neon_dotprod", gcc, ("-static",), "cortex-a76")
        # A Mac compiles with clang.
        cross = ("-static", "--target=aarch64-linux-gnu")
        found["neon_dotprod_clang"] = Target("neon_dotprod", "clang++-19", cross, "cortex-a76")
    return found


TARGETS = targets()


def build_driver(target, program):
    sources, flags = cpu_library(target.isa).prepare(program.parent)
    subprocess.run(
        [
            require_tool(target.compiler),
            *(*flags, *target.flags, "-std=c++17", "-Werror", "-pthread"),
            *(source for source in sources if Path(source).name != "ops.cpp"),
            _SOURCE,
            *("-o", program),
        ],
        check=True,
    )


@contextmanager
def started(target, cwd=None):
    emulator = []
    if target.emulated_cpu:
        emulator = [require_tool("qemu-aarch64"), "-cpu", target.emulated_cpu]
    # The product's name for its own build changes with the kernels' sources and flags.
    kernels = cpu_library(target.isa).file_name()
    build = (target.compiler, target.flags)
    inputs = [kernels, build, version_of(require_tool(target.compiler)), _SOURCE, Path(__file__)]
    program = kept("cpu-driver", inputs, lambda path: build_driver(target, path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*emulator, program], cwd=cwd, **pipes) as process:
        yield Driver(process)


def _parameter(name):
    """Each build takes a minute. The product's own is tested through torch."""
    is_main = name in ("sanitized", "neon_dotprod_clang")
    return pytest.param(name, marks=() if is_main else pytest.mark.portability)


@pytest.fixture(scope="module", params=list(map(_parameter, TARGETS)))
def on_every_target(request):
    with started(TARGETS[request.param]) as driver:
        yield driver
    assert driver.process.returncode == 0
