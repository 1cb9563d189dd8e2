"""Where Apple's GPUs differ in what the shaders may rely on, and the profile for this one."""

import re
from dataclasses import replace
from functools import cache

import torch

from .._base import disk_cache
from .._formats import FORMATS
from .._ops.dense import Linear
from .._plan.problem import plan_for
from .._plan.profiles import APPLE, Profile
from .._plan.source import metal_source
from .backends import ShaderBackend, try_example
from .device import Device
from .metal_runtimes import MetalRuntime, machine_key
from .runtime import Compiler

SECTION = "subnormal-halves"
# The first of each series to have bfloat16 arithmetic, and Metal 4's matrix units.
FIRST_WITH_BFLOAT = {"M": 3, "A": 17}
FIRST_WITH_MATRIX_UNITS = {"M": 5, "A": 19}


def is_at_least(chip: str, first_of_series: dict[str, int]) -> bool:
    found = re.match(r"Apple ([MA])(\d+)", chip)
    return found is not None and int(found[2]) >= first_of_series[found[1]]


@cache
def apple_profile(subnormal_halves: bool, native_bfloat: bool) -> Profile:
    """One object for each kind, since plans are remembered by it."""
    if (subnormal_halves, native_bfloat) == (APPLE.subnormal_halves, APPLE.native_bfloat):
        return APPLE
    name = "apple" + "_flushing" * (not subnormal_halves) + "_bfloat" * native_bfloat
    return replace(APPLE, name=name, subnormal_halves=subnormal_halves, native_bfloat=native_bfloat)


def _keeps_subnormal_halves(device: Device, runtime: MetalRuntime) -> bool:
    """By a product that reads its codes as such. A GPU that flushes them sees every code as 0."""
    problem = Linear.typical(Linear.typical_product(FORMATS["q4_0"], torch.float16), tokens=1)
    plan = plan_for(problem, APPLE, APPLE.one_token)
    key = repr((machine_key(runtime), [metal_source(kernel) for kernel in plan.kernels]))
    if disk_cache.load(SECTION, key) is not None:
        return True
    compiler = Compiler(runtime)
    compiler.compile([plan])
    if compiler.fault(plan):
        return False
    backend = ShaderBackend("metal", runtime, APPLE)
    outcome = try_example(Linear, problem, APPLE.one_token, backend, device.torch)
    device.confirm_work()
    # A failure is not kept: it may come from an aborted command buffer that nothing watched.
    if outcome.passed:
        disk_cache.store(SECTION, key, b"")
    return outcome.passed


def probe_profile(device: Device, runtime: MetalRuntime) -> Profile:
    has_bfloat = is_at_least(runtime.chip, FIRST_WITH_BFLOAT)
    return apple_profile(_keeps_subnormal_halves(device, runtime), has_bfloat)


def describe(profile: Profile) -> str:
    codes = "as subnormal halves"
    if not profile.subnormal_halves:
        codes = "as integers, which is slower, because subnormal halves failed their self-test"
    tiles = "bfloat16" if profile.native_bfloat else "float32, since this GPU emulates bfloat16"
    return f"Codes are read {codes}.\nA bfloat16 prompt is multiplied in {tiles}."
