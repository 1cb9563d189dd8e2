"""Everything that can run the ops here, behind one interface that takes and gives CPU tensors."""

import os
import sys
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product
from random import Random
from types import FunctionType
from typing import NamedTuple

import pytest
import torch

from tests.doubles import simulator
from tests.support.tools import missing
from torch_metalq._device import device_for, present_device
from torch_metalq._device.backends import Backend, ShaderBackend
from torch_metalq._device.cuda import cuda_backend, profile_for
from torch_metalq._device.metal_runtimes import CompileShaderRuntime
from torch_metalq._formats import FORMATS, Format
from torch_metalq._ops.operator import OPERATORS
from torch_metalq._plan.profiles import APPLE, PLAINEST_MAT_VEC, Profile
from torch_metalq._plan.source import metal_source

# `make test-all` sets this. Otherwise large families of cases are sampled.
TEST_ALL = bool(os.environ.get("TORCH_METALQ_TEST_ALL"))

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Small blocks; large ones with a codebook; none.
ENCODED_FORMATS = [name for name, format in FORMATS.items() if format._largest is not None]
UNLIKE_FORMATS = ["q4_0", "iq3_s", "bf16"]
_PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = ["cpu", *(gpu for gpu, is_present in _PRESENT.items() if is_present)]
ON_APPLE_GPU = "mps" in DEVICES and sys.platform == "darwin"
BACKEND_NAMES = {"cpu": "cpu", "cuda": "cuda", "mps": "metal"}


def compiler_for(device):
    """Inductor's own Metal code is beyond the fake device."""
    return "aot_eager" if device == "mps" and not ON_APPLE_GPU else "inductor"


def quick_compiler_for(device):
    """For a case that is about tracing. On the CPU, inductor takes long to build its C++."""
    return "aot_eager" if device == "cpu" and not TEST_ALL else compiler_for(device)


class SimulatorRuntime:
    def __init__(self, lane_layout=0):
        self._lane_layout = lane_layout
        if tools := simulator.missing_tools():
            missing(", ".join(tools))

    @staticmethod
    @cache
    def _pipeline(kernel, lane_layout):
        return simulator.compile_kernel(metal_source(kernel), kernel.name, lane_layout=lane_layout)

    def launch(self, plan, operands):
        for launch in plan.launches:
            buffers = [operands[i] for i in launch.operands]
            pipeline = self._pipeline(launch.kernel, self._lane_layout)
            pipeline.run(launch.groups, launch.kernel.threads, buffers, launch.params)


@dataclass(frozen=True)
class Poisoning:
    """Fills what a plan allocates with nonsense, so that an element that is never written shows."""

    runtime: object

    def launch(self, plan, operands):
        for made in operands[-len(plan.allocations) :]:
            made.fill_(torch.nan if made.is_floating_point() else 2**30)
        self.runtime.launch(plan, operands)


def move(tensor, device):
    """The same view, strides and offset included, of a copy of its storage."""
    if tensor is None or tensor.device.type == device:
        return tensor
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return storage.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Projection(NamedTuple):
    packed: torch.Tensor
    format: Format
    bias: torch.Tensor | None = None


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float
    one_plus: bool = False


class Experts(NamedTuple):
    gate_up: torch.Tensor
    gate_up_format: Format
    down: torch.Tensor
    down_format: Format
    activation: str


def call_on(device, op, *arguments):
    """Tuples among the arguments are spread, and a format may be given by its row."""
    flat = (a for group in arguments for a in (group if isinstance(group, tuple) else [group]))
    call = OPERATORS[op](*(a.name if isinstance(a, Format) else a for a in flat))
    return call.map(lambda tensor: move(tensor, device))


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    make_backend: object
    profile: Profile | None = None

    def __str__(self):
        return self.name

    @property
    def is_rationed(self):
        """Whether its kernels are simulated, and so slow that it gets a smaller sample of cases."""
        is_fake = self.device == "mps" and not ON_APPLE_GPU
        return (self.name == "simulator" or is_fake) and not TEST_ALL

    @cache  # noqa: B019 (targets live as long as the process)
    def backend(self, geometry=None):
        if geometry is not None:
            return replace(self.backend(), geometry=geometry)
        backend = self.make_backend()
        if isinstance(backend, ShaderBackend):
            return replace(backend, runtime=Poisoning(backend.runtime))
        return backend

    def run(self, op, *arguments, geometry=None):
        return self.backend(geometry).run(call_on(self.device, op, *arguments)).cpu()

    def linear(self, x, packed, format, bias=None, geometry=None):
        return self.run("linear", x, packed, format, bias, geometry=geometry)

    def dequantize(self, packed, format, dtype=torch.float32):
        return self.run("dequantize", packed, format, dtype)

    def embedding(self, ids, packed, format, dtype=torch.float32):
        return self.run("embedding", ids, packed, format, dtype)

    def grouped_linear(self, x, ids, packed, format, bias=None, geometry=None):
        arguments = (x, ids, packed, format, bias)
        return self.run("grouped_linear", *arguments, geometry=geometry)

    def moe(self, x, ids, weights, experts, geometry=None):
        return self.run("moe", x, ids, weights, experts, geometry=geometry)


SHADER_TARGETS = []
# The simulator needs Linux. A Mac has the real thing.
if sys.platform == "linux":
    SHADER_TARGETS += [
        Target("simulator", "cpu", lambda: ShaderBackend("metal", SimulatorRuntime(), APPLE), APPLE)
    ]
if "mps" in DEVICES:
    SHADER_TARGETS += [
        Target("mps", "mps", lambda: device_for(present_device("mps")).backend, APPLE)
    ]
if ON_APPLE_GPU:
    SHADER_TARGETS += [
        Target(
            "mps_compile_shader",
            "mps",
            lambda: ShaderBackend("metal", CompileShaderRuntime(), APPLE),
            APPLE,
        )
    ]
if torch.cuda.is_available():
    SHADER_TARGETS += [
        Target(
            "cuda",
            "cuda",
            lambda: cuda_backend(0),
            profile_for(torch.cuda.get_device_capability(0)),
        ),
        Target("cuda_portable", "cuda", lambda: cuda_backend(0, APPLE), APPLE),
    ]
CPU_TARGETS = [
    Target("cpu", "cpu", lambda: device_for(torch.device("cpu")).backend),
    Target("reference", "cpu", Backend),
]
TARGETS = SHADER_TARGETS + CPU_TARGETS


def every_geometry(profile):
    """Each geometry of the profile, and each way in which the planner splits K among them."""
    shared = [(profile.one_token, 2), (profile.slim, 8), (profile.few_tokens[1], 4)]
    return [
        profile.one_token,
        *([replace(profile.one_token, rows=profile.one_token.rows - 1)] if profile.cores else []),
        *([profile.crowded] if profile.crowded else []),
        profile.slim,
        profile.unquantised,
        *profile.few_tokens,
        PLAINEST_MAT_VEC,
        *(replace(g, sharers=n, simdgroups=max(g.simdgroups, n)) for g, n in shared),
        *profile.tiles,
        *(replace(tile, splits=3) for tile in profile.tiles),
    ]


def every_expert_geometry(profile):
    shared = replace(profile.expert_mat_vec, sharers=4, simdgroups=4)
    return [profile.expert_mat_vec, shared, PLAINEST_MAT_VEC, *profile.expert_tiles]


def sample(*axes):
    """A seeded choice of cases in which every two values meet; all cases under `make test-all`."""
    cases = list(product(*axes))
    if TEST_ALL:
        return cases
    Random(0).shuffle(cases)
    pairs = {case: set(combinations(enumerate(case), 2)) for case in cases}
    unmet, chosen = set().union(*pairs.values()), []
    while unmet:
        chosen.append(max(cases, key=lambda case: len(pairs[case] & unmet)))
        unmet -= pairs[chosen[-1]]
    return chosen


def plans(geometries, main_geometries, *axes):
    """(geometry, format, *axes): each geometry on unlike formats, each format on the main ones."""
    if TEST_ALL:
        return sample(geometries, FORMATS, *axes)
    others = [format for format in FORMATS if format not in UNLIKE_FORMATS]
    # Shifted for each format, so that a geometry meets every value of the other axes.
    rest = [
        (geometry, format, *(axis[(i + j) % len(axis)] for axis in axes))
        for i, format in enumerate(others)
        for j, geometry in enumerate(main_geometries)
    ]
    return sample(geometries, UNLIKE_FORMATS, *axes) + rest


def linear_plans(profile):
    main = [profile.one_token, profile.few_tokens[0], profile.tiles[0]]
    return plans(every_geometry(profile), main, DTYPES)


def label(value):
    if isinstance(value, FunctionType):
        return value.__name__
    if isinstance(value, Profile):
        return value.name
    if hasattr(value, "simdgroups") or hasattr(value, "splits"):
        return type(value).__name__ + "_".join(map(str, vars(value).values()))
    return str(value).removeprefix("torch.")


def parametrize(names, cases):
    return pytest.mark.parametrize(names, cases, ids=label)
