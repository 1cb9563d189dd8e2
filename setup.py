"""Builds the native code at install time, if torch is there (pip install --no-build-isolation).

Otherwise the wheel is pure Python and it is built at first use. The rest of the package's
description is in pyproject.toml.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


def import_base(module):
    """Import from torch_metalq/_base alone: the whole package needs all its dependencies."""
    if "_base" not in sys.modules:
        init = Path(__file__).resolve().parent / "torch_metalq" / "_base" / "__init__.py"
        spec = importlib.util.spec_from_file_location("_base", init)
        sys.modules["_base"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["_base"])
    return importlib.import_module(f"_base.{module}")


class BuildKernels(build_ext):
    """Uses the first-use builder, so that the binary carries the name that the loader looks for."""

    def run(self):
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("metalq_*.so"):
            stale.unlink()
        logs = Path(self.build_temp).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        build, libraries = import_base("native_build"), import_base("native_libraries")
        descriptions = [
            lambda: libraries.cpu_library(libraries.choose_isa()),
            lambda: libraries.encoder_library(libraries.choose_isa()),
            *([libraries.mps_library] if sys.platform == "darwin" else []),
        ]
        for describe in descriptions:
            try:
                library = describe()
                target, log = folder / library.file_name(), logs / f"{library.name}.log"
                build.compile_library(library, target, log)
            except build.NativeBuildError as error:
                self.warn(f"{error}; it will be built at first use instead")


# The last two are csrc/ and shaders/, which pyproject.toml maps into the package.
packages = [
    *find_packages(include=["torch_metalq*"]),
    "torch_metalq._csrc",
    "torch_metalq._shaders",
]
if importlib.util.find_spec("torch"):
    kernels = Extension("torch_metalq._base.kernels", sources=[], optional=True)
    setup(packages=packages, ext_modules=[kernels], cmdclass={"build_ext": BuildKernels})
else:
    setup(packages=packages)
