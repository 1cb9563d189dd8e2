"""Builds the native code at install time, if torch is there (pip install --no-build-isolation).

Otherwise the wheel is pure Python and it is built at first use. The rest of the package's
description is in pyproject.toml.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def import_native(module):
    """Import from torch_metalq/_native alone: the whole package needs all its dependencies."""
    if "_native" not in sys.modules:
        init = Path(__file__).resolve().parent / "torch_metalq" / "_native" / "__init__.py"
        spec = importlib.util.spec_from_file_location("_native", init)
        sys.modules["_native"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["_native"])
    return importlib.import_module(f"_native.{module}")


def cpu_library():
    return import_native("cpu").cpu_library(import_native("isa").choose_isa())


def encoder_library():
    return import_native("encoders").encoder_library(import_native("isa").choose_isa())


def mps_library():
    return import_native("mps").mps_library()


class BuildKernels(build_ext):
    """Uses the first-use builder, so that the binary carries the name that the loader looks for."""

    def run(self):
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("metalq_*.so"):
            stale.unlink()
        logs = Path(self.build_temp).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        bridges = [mps_library] if sys.platform == "darwin" else []
        for describe in (cpu_library, encoder_library, *bridges):
            try:
                library = describe()
                target, log = folder / library.file_name(), logs / f"{library.name}.log"
                import_native("compiler").compile_library(library, target, log)
            except import_native("library").NativeBuildError as error:
                self.warn(f"{error}; it will be built at first use instead")


if importlib.util.find_spec("torch"):
    kernels = Extension("torch_metalq._native.kernels", sources=[], optional=True)
    setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels})
else:
    setup()
