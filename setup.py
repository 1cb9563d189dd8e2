"""Builds the native code at install time, if torch is there (pip install --no-build-isolation).

Otherwise the wheel is pure Python and it is built at first use. The rest of the package's
description is in pyproject.toml.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


def import_alone(module):
    """Import `package.module` of torch_metalq without the __init__.py files above it.

    Those need all the dependencies, and only torch is there yet.
    """
    root, package = Path(__file__).resolve().parent / "torch_metalq", module.partition(".")[0]
    for name, folder in {"_metalq": root, f"_metalq.{package}": root / package}.items():
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [str(folder)]
    return importlib.import_module(f"_metalq.{module}")


class BuildKernels(build_ext):
    """Uses the first-use builder, so that the binary carries the name that the loader looks for."""

    def run(self):
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("metalq_*.so"):
            stale.unlink()
        logs = Path(self.build_temp).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        build, targets = import_alone("_base.native_build"), import_alone("_base.native_libraries")
        native = import_alone("_formats.native")
        descriptions = [
            lambda: native.cpu_library(targets.choose_isa()),
            lambda: native.encoder_library(targets.choose_isa()),
            *([targets.mps_library] if sys.platform == "darwin" else []),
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
