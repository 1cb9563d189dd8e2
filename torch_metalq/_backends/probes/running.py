"""Runs a probe on a backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_map_only

from ..._plan import Kernel, Plan
from ..interface import Backend
from ..shader import Runtime, ShaderBackend
from .cases import Probe


@dataclass(frozen=True)
class Outcome:
    error: float
    bound: float
    kernels: tuple[Kernel, ...]

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        return f"a relative error of {self.error:.2g}, where {self.bound:g} is allowed"


@dataclass
class _Watched:
    """Notes what is launched, and makes an output that is never written show as NaN."""

    runtime: Runtime
    kernels: tuple[Kernel, ...] = ()

    def launch(self, plan: Plan, operands: Sequence[torch.Tensor]) -> None:
        self.kernels += plan.kernels
        for made in operands[-len(plan.allocations) :]:
            made.fill_(torch.nan if made.is_floating_point() else 0)
        self.runtime.launch(plan, operands)


def run_probe(probe: Probe, backend: Backend, device: torch.device) -> Outcome:
    watched = None
    if isinstance(backend, ShaderBackend):
        watched = _Watched(backend.runtime)
        backend = replace(backend, runtime=watched, vetted_plan=None)
    arguments = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device, copy=True), probe.arguments
    )
    result = getattr(backend, probe.op)(*arguments).cpu().double()
    if probe.observe:
        result = probe.observe(result, tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
    error = ((result - probe.expected).norm() / probe.expected.norm()).item()
    bound = probe.cpu_bound if backend.name == "cpu" else probe.bound
    return Outcome(error, bound, watched.kernels if watched else ())
