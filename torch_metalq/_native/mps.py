"""The Objective-C++ bridge to PyTorch's MPS stream."""

from .library import NativeLibrary
from .loader import load_library
from .paths import source_dir


def mps_library() -> NativeLibrary:
    # No -std: cpp_extension passes the one that this torch's headers need.
    return NativeLibrary(
        name="metalq_mps",
        root=source_dir("csrc"),
        sources=("mps/bridge.mm", "mps/replay.cpp"),
        folders=("mps", "common"),
        compile_flags=("-O2", "-fno-objc-arc"),
        link_flags=("-framework", "Metal", "-framework", "Foundation"),
    )


def load_mps_bridge() -> None:
    """Register `torch.ops._metalq_bridge`. Raises NativeBuildError if that cannot be done."""
    load_library(mps_library())
