"""Writes the assembled text of a kernel of each family, as an Apple GPU would get it.

python scripts/write_shaders.py FOLDER [FORMAT ...]

Those that need Metal 4 go in FOLDER/4, and the others in FOLDER/3.
"""

import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import torch

from torch_metalq import FORMATS
from torch_metalq._backends.families import family_cases, occasional_cases, weightless_cases
from torch_metalq._backends.shader import ShaderBackend
from torch_metalq._ops import FLOAT_DTYPES
from torch_metalq._plan import APPLE, APPLE_TENSOR, Plan, metal_source


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def launch(self, plan: Plan, operands: Sequence[torch.Tensor]) -> None:
        for kernel in plan.kernels:
            folder = self.folder / ("4" if kernel.needs_metal_4 else "3")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{kernel.name}.metal").write_text(metal_source(kernel))


def main(folder: str, *formats: str) -> None:
    writer = Writer(Path(folder))
    profiles = (APPLE, *APPLE_TENSOR.values())
    for profile, format, dtype in product(profiles, formats or FORMATS, FLOAT_DTYPES):
        for _, geometry, probe in [
            *family_cases(profile, FORMATS[format], dtype),
            *occasional_cases(profile, FORMATS[format], dtype),
            *weightless_cases(dtype),
        ]:
            getattr(ShaderBackend("metal", writer, profile, geometry), probe.op)(*probe.arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
