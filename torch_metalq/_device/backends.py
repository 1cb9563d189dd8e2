"""A backend runs checked calls: by their references, or by their plans on a GPU's runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._ops.operator import Operator
from .._plan.launch import Kernel, Launch, Plan
from .._plan.problem import Problem, plan_for
from .._plan.profiles import Geometry, Profile


class Backend:
    """As it stands, this runs the references: slow, but they work on any device."""

    name = "reference"

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What `moe` keeps each expert's result in, until it sums them."""
        return torch.float32

    def run(self, call: Operator) -> Tensor:
        call.check_for(self.entry_dtype)
        return self._run(call)

    def _run(self, call: Operator) -> Tensor:
        return call.reference()


class Launcher(Protocol):
    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        """Compile what is new in the plan and enqueue its launches."""


class Runtime(Launcher, Protocol):
    """A way to run the shaders on a GPU."""

    compiles_on_any_thread: bool

    def compile(self, launch: Launch) -> object:
        """Raises RuntimeError, with the compiler's own message, if the GPU cannot run it."""


# From an operator and its problem to this GPU's plan, tuned or tested; None if no kernel is sound.
Chooser = Callable[[Any, Problem], Plan | None]


@dataclass
class ShaderBackend(Backend):
    name: str = field()
    runtime: Launcher
    profile: Profile
    # Overrides the planner's choice for a product, and `choose` too.
    geometry: Geometry | None = None
    choose: Chooser | None = None

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _run(self, call: Operator) -> Tensor:
        if isinstance(prepared := call.prepare(), Tensor):
            return prepared
        problem, inputs = prepared
        if self.choose is None or self.geometry is not None:
            plan = plan_for(problem, self.profile, self.geometry)
        elif (chosen := self.choose(type(call), problem)) is not None:
            plan = chosen
        else:
            return call.reference()
        made = [inputs[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
        if plan.launches:
            self.runtime.launch(plan, inputs + made)
        return made[0]


@dataclass
class Watched:
    """Notes what is launched, and makes an output that is never written show as NaN."""

    runtime: Launcher
    kernels: tuple[Kernel, ...] = ()

    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        self.kernels += plan.kernels
        for made in operands[-len(plan.allocations) :]:
            made.fill_(torch.nan if made.is_floating_point() else 0)
        self.runtime.launch(plan, operands)


class Outcome(NamedTuple):
    error: float
    bound: float
    kernels: tuple[Kernel, ...]

    @classmethod
    def of(cls, y: Tensor, exact: Tensor, bound: float, watched: Watched | None) -> "Outcome":
        error = ((y.to(exact.dtype) - exact).norm() / exact.norm()).item()
        return cls(error, bound, watched.kernels if watched else ())

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        return f"a relative error of {self.error:.2g}, where {self.bound:g} is allowed"


def try_example(
    operator: type[Operator],
    problem: Problem,
    geometry: Geometry | None,
    backend: Backend,
    device: torch.device,
) -> Outcome:
    """Run the operator's example for that problem, against its reference on the CPU in float64."""
    with torch.autocast("cpu", enabled=False):
        example, watched = operator.example(problem, geometry), None
        exact = example.map(lambda t: t.double() if t.is_floating_point() else t.clone())
        expected = exact.outcome(exact.reference()).double()
    if isinstance(backend, ShaderBackend):
        watched = Watched(backend.runtime)
        backend = replace(backend, runtime=watched, geometry=geometry, choose=None)
    call = example.map(lambda tensor: tensor.to(device, copy=True))
    result = backend._run(call).cpu()
    bound = example.bound(geometry, on_cpu=backend.name == "cpu")
    return Outcome.of(call.map(Tensor.cpu).outcome(result), expected, bound, watched)
