"""Compiles the kernels of a plan for an NVIDIA GPU, and runs nothing."""

import torch

from tests.support.references import random_weight
from torch_metalq._device import nvrtc
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._ops.dense import Linear

HOPPER, AMPERE, TURING = (9, 0), (8, 0), (7, 5)


class CompileOnly:
    def __init__(self, profile, capability):
        self.profile, self.capability, self.binaries = profile, capability, []

    def launch(self, plan, operands):
        for launch in plan.launches:
            source = nvrtc.cuda_source(launch.kernel, self.profile.primitives, len(launch.params))
            self.binaries.append(nvrtc.compile_cubin(source, launch.kernel.name, self.capability))


def compile_linear(profile, capability, geometry, format="q4_0", dtype=torch.float16, width=256):
    runtime = CompileOnly(profile, capability)
    x, packed = torch.zeros(1, width, dtype=dtype), random_weight(2, width, format)
    ShaderBackend("cuda", runtime, profile, geometry).run(Linear(x, packed, format))
    return runtime.binaries


def are_binaries(binaries):
    return bool(binaries) and all(binary.startswith(b"\x7fELF") for binary in binaries)
