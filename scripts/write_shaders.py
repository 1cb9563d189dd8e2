"""Writes the assembled text of a kernel of each family, as an Apple GPU would get it.

python scripts/write_shaders.py FOLDER [FORMAT ...]

Those that need Metal 4 go in FOLDER/4, and the others in FOLDER/3.
"""

import sys
from itertools import product
from pathlib import Path

import torch

from torch_metalq import FORMATS, Format
from torch_metalq._ops.checks import FLOAT_DTYPES
from torch_metalq._ops.operator import OPERATORS
from torch_metalq._plan.launch import Kernel
from torch_metalq._plan.profiles import APPLE, APPLE_TENSOR, Profile
from torch_metalq._plan.source import metal_source


def kernels_of_cases(profile: Profile, format: Format, dtype: torch.dtype) -> set[Kernel]:
    """At least one of each family."""
    return {
        kernel
        for operator in OPERATORS.values()
        for case in operator.cases(format, dtype, profile)
        for kernel in case.problem.plan(profile, case.geometry).kernels
    }


def main(folder: str, *formats: str) -> None:
    profiles = (APPLE, *APPLE_TENSOR.values())
    kernels = {
        kernel
        for profile, format, dtype in product(profiles, formats or FORMATS, FLOAT_DTYPES)
        for kernel in kernels_of_cases(profile, FORMATS[format], dtype)
    }
    for kernel in kernels:
        path = Path(folder, "4" if kernel.needs_metal_4 else "3", f"{kernel.name}.metal")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(metal_source(kernel))


if __name__ == "__main__":
    main(*sys.argv[1:])
