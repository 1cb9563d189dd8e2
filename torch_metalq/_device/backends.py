"""A backend runs checked calls: by their references, or by their plans on a GPU's runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.operator import OPERATORS, Operator
from .._plan.launch import Kernel, Plan
from .._plan.operands import starts_aligned
from .._plan.problem import Problem, plan_for
from .._plan.profiles import Geometry, Profile
from .program import Call, Instruction, Launches, Program, Replayer, scratch_for
from .runtime import Compiler, Launcher, Runtime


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

    @property
    def replayer(self) -> Replayer:
        return Replayer()

    def _checked(self, call: Call) -> Operator | None:
        """The call as one of our operators that have kernels, if it is one."""
        call.check()
        space, _, name = call.op.name().partition("::")
        if space != "metalq" or name not in OPERATORS or OPERATORS[name].is_composite:
            return None
        ours = OPERATORS[name](*call.arguments)
        call.check_results([ours.check()])
        ours.check_for(self.entry_dtype)
        return ours

    def _resolve(self, call: Call, ours: Operator) -> Instruction | None:
        """None leaves it a leftover."""
        return None

    def instruction(self, call: Call) -> Instruction:
        ours = self._checked(call)
        resolved = None if ours is None else self._resolve(call, ours)
        return resolved or Instruction(call, 1, False, self.replayer.lower(call))

    def prepare(self, calls: Sequence[Call], likely_plan: Callable[[Problem], Plan]) -> None:
        """Compile ahead of `instruction`, which reports whatever does not compile."""

    def program(
        self, instructions: Sequence[Instruction], scratch: Tensor | None = None
    ) -> Program:
        """Programs that never run at once may share one `scratch_for` their instructions."""
        return self.replayer.program(instructions, scratch_for(instructions, scratch))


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

    def _plan(self, call: Operator, problem: Problem) -> Plan | None:
        if self.choose is None or self.geometry is not None:
            return plan_for(problem, self.profile, self.geometry)
        return self.choose(type(call), problem)

    def _run(self, call: Operator) -> Tensor:
        if isinstance(prepared := call.prepare(), Tensor):
            return prepared
        problem, inputs = prepared
        if (plan := self._plan(call, problem)) is None:
            return call.reference()
        made = [inputs[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
        if plan.launches:
            self.runtime.launch(plan, inputs + made)
        return made[0]

    @cached_property
    def replayer(self) -> Replayer:
        runtime = self.runtime
        return runtime.replayer if isinstance(runtime, Runtime) else Replayer(runtime.launch)

    def _in_place(self, call: Operator) -> tuple[Problem, list[Tensor]] | None:
        """What `prepare` gives, if a plan's launches on the call's own memory are all its work."""
        if isinstance(prepared := call.prepare(), Tensor):
            return None
        own = {a.untyped_storage().data_ptr() for a in call.arguments if isinstance(a, Tensor)}
        return prepared if all(t.untyped_storage().data_ptr() in own for t in prepared[1]) else None

    def _plan_apart(
        self, problem: Problem, sequences: int, plan_of: Callable[[Problem], Plan | None]
    ) -> Plan | None:
        """One that gives each of so many sequences the bits that `plan_of` gives a lone one."""
        if sequences == 1:
            return plan_of(problem)
        lone = plan_of(problem.of_one(sequences))
        return lone and problem.plan_like(lone, sequences, self.profile)

    def _resolve(self, call: Call, ours: Operator) -> Instruction | None:
        places = [place for place in call.results if place is not None]
        if not all(map(_is_like_new, places)) or (prepared := self._in_place(ours)) is None:
            return None
        problem, inputs = prepared
        if (plan := self._plan_apart(problem, call.apart, partial(self._plan, ours))) is None:
            return None
        work = Launches(plan, inputs + places, plan.allocations[len(places) :])
        lowered = self.replayer.lower(work)
        return Instruction(call, len(plan.launches), True, lowered, work.offsets[-1])

    def prepare(self, calls: Sequence[Call], likely_plan: Callable[[Problem], Plan]) -> None:
        if isinstance(self.runtime, Runtime):
            plans = []
            for call in calls:
                if (ours := self._checked(call)) and (prepared := self._in_place(ours)):
                    plans.append(self._plan_apart(prepared[0], call.apart, likely_plan))
            Compiler(self.runtime).compile(list(filter(None, plans)))


def _is_like_new(place: Tensor) -> bool:
    """Whether a kernel can take it for a tensor that its plan allocated."""
    return place.is_contiguous() and starts_aligned(place)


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
