"""Builds and loads the native code in csrc/.

setup.py loads this package on its own, so it imports nothing else from torch_metalq.
"""

from .cpu import load_cpu_kernels
from .encoders import load_encoders
from .fallback import fall_back, warn_once
from .library import NativeBuildError
from .mps import load_mps_bridge
from .paths import cache_dir, source_dir

__all__ = [
    "NativeBuildError",
    "cache_dir",
    "fall_back",
    "load_cpu_kernels",
    "load_encoders",
    "load_mps_bridge",
    "source_dir",
    "warn_once",
]
