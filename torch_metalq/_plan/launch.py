"""What a plan is: allocations and kernel launches, as data that any GPU runtime can replay."""

import ctypes
import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

LANES = 32
GROUP_VALUES = 32
RUN_VALUES = 8
# A kernel's name that is longer than the first is cut to the second, and given a digest.
_LONGEST_NAME, _CUT_NAME = 160, 64

METAL_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.int32: "int",
    torch.int64: "long",
}


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two_from(count: int) -> int:
    """The least that is at least `count`, which is positive."""
    return 1 << (count - 1).bit_length()


def float_param(value: float) -> int:
    """The bits of the nearest float32, as shaders/common.h reads them."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


@dataclass(frozen=True)
class Kernel:
    """One instantiation of the template `family`, which stands in shaders/`family`.metal."""

    family: str
    arguments: tuple[str | int | bool, ...]
    threads: int
    headers: tuple[str, ...] = ()
    # How many a thread may use, for compilers that can be told.
    registers: int = 128
    # Files in shaders/, besides the formats' headers, that its template arguments come from.
    includes: tuple[str, ...] = ()

    @property
    def needs_metal_4(self) -> bool:
        return any(name.startswith("metal4/") for name in self.includes)

    @cached_property
    def instance(self) -> str:
        words = (str(a).lower() if isinstance(a, bool) else str(a) for a in self.arguments)
        return f"{self.family}<{', '.join(words)}>"

    @cached_property
    def name(self) -> str:
        """Short enough for a file's, though a formula could run to a thousand characters."""
        name = re.sub(r"\W+", "_", self.instance).strip("_")
        if len(name) <= _LONGEST_NAME:
            return name
        digest = hashlib.sha256(self.instance.encode()).hexdigest()[:16]
        return f"{name[:_CUT_NAME].rstrip('_')}_{digest}"


@dataclass(frozen=True)
class Launch:
    """`groups` whole threadgroups in a row.

    Buffer i is the plan's operand `operands[i]`, and the next buffer holds `params` as int64s.
    """

    kernel: Kernel
    groups: int
    operands: tuple[int, ...]
    params: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kernel.instance}: {self.groups} x {self.kernel.threads} threads"


@dataclass(frozen=True)
class Allocation:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Plan:
    """The operands are the op's tensors, then these allocations. The first of them is returned."""

    allocations: tuple[Allocation, ...]
    launches: tuple[Launch, ...]
    # What it was asked to be made with, if anything.
    geometry: Any = None

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(launch.kernel for launch in self.launches))

    def __str__(self) -> str:
        return "\n".join(map(str, self.launches)) or "no launch"
