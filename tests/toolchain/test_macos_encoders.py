"""The encoders, built for arm64 macOS against the real torch wheels. Nothing is run."""

import sys

import pytest

from tests.doubles.macos.cross_build import cross_build
from tests.doubles.macos.mach_o import MachO
from tests.doubles.macos.wheels import TORCH_VERSIONS
from tests.toolchain.test_macos_build import unresolved
from torch_metalq._base.native_libraries import encoder_library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cross-compiles from Linux")


@pytest.mark.parametrize("version", TORCH_VERSIONS)
def test_the_encoders_compile_cleanly_and_link(version, tmp_path):
    cross_build(encoder_library("neon_dotprod", "darwin"), version, tmp_path / "encoders.so")
    encoders = MachO(tmp_path / "encoders.so")
    assert unresolved(encoders) == []
    assert encoders.imports()["_torch_parallel_for"] == "libtorch_cpu.dylib"
