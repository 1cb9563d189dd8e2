"""Builds the driver for each instruction set that can run or be emulated here, and starts it."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.doubles.macos.once import made_once
from tests.support.tools import require_tool
from torch_metalq._base.native_libraries import compile_flags, supported_isas
from torch_metalq._base.settings import source_dir

from .client import Driver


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
    kernels = source_dir("csrc") / "cpu"
    subprocess.run(
        [
            require_tool(target.compiler),
            *compile_flags(target.isa, sys.platform),
            *target.flags,
            *("-std=c++17", "-Werror", "-pthread", f"-I{kernels}"),
            *(source for source in kernels.glob("*.cpp") if source.name != "ops.cpp"),
            Path(__file__).parent / "driver.cpp",
            *("-o", program),
        ],
        check=True,
    )


@pytest.fixture(scope="module", params=TARGETS)
def on_every_target(request, tmp_path_factory):
    """Built once for all of a run's files and workers."""
    target = TARGETS[request.param]
    emulator = []
    if target.emulated_cpu:
        emulator = [require_tool("qemu-aarch64"), "-cpu", target.emulated_cpu]
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    folder = made_once(
        run / f"cpu-driver-{request.param}", lambda folder: build_driver(target, folder / "driver")
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*emulator, folder / "driver"], **pipes) as process:
        yield Driver(process)
    assert process.returncode == 0
