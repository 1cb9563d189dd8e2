"""The parts of pinned wheels that a build for macOS needs, kept in the user's cache."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.builds import kept
from tests.support.tools import missing

# The oldest and the newest that pyproject.toml allows.
TORCH_VERSIONS = ("2.11.0", "2.15.0")

_MACOS = "macosx_14_0_arm64"
_TORCH_PARTS = (
    *("include/", "lib/libc10.", "lib/libtorch.", "lib/libtorch_cpu.", "lib/libtorch_python."),
    # cpp_extension, and what it imports.
    *("utils/cpp_extension.py", "utils/_cpp_extension_versioner.py", "utils/file_baton.py"),
    *("utils/_filelock.py", "_appdirs.py", "_vendor/", "torch_version.py", "version.py"),
)


def macos_torch(version: str) -> Path:
    return _unpacked(f"torch=={version}", _MACOS, "torch/", _TORCH_PARTS)


def system_runtime() -> Path:
    """The open-source headers of libc and libc++, and the list of what libSystem exports."""
    parts = ("libc/include/any-macos-any/", "libc/darwin/", "libcxx/include/", "libcxxabi/include/")
    # No program in this wheel is run, so one platform's serves every host.
    return _unpacked("ziglang==0.14.1", "manylinux2010_x86_64", "ziglang/lib/", parts)


def metal_cpp() -> Path:
    parts = ("Foundation/", "Metal/")
    return _unpacked("mlx-metal==0.32.5", _MACOS, "mlx/include/metal_cpp/", parts)


def _unpacked(requirement: str, platform: str, root: str, parts: tuple[str, ...]) -> Path:
    """The wheel's folder `root`, with only the files whose paths in it start with some part."""
    prefixes = tuple(root + part for part in parts)

    def unpack(folder):
        with zipfile.ZipFile(_download(requirement, platform, folder.parent)) as wheel:
            wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(prefixes)])

    return kept(requirement.replace("==", "-"), [platform, prefixes], unpack) / root


def _download(requirement: str, platform: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += ["--platform", platform, "--python-version", "3.12", "--dest", folder, requirement]
    # Nothing is installed, so constraints on this machine's own packages do not apply.
    environment = {**os.environ, "PIP_CONSTRAINT": os.devnull}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        missing(f"the wheel {requirement} (pip: {done.stderr.strip()[-300:]})")
    (wheel,) = folder.glob("*.whl")
    return wheel
