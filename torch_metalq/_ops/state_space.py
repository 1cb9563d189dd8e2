"""One token of Mamba-2's selective state space."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format
from .._plan.launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .._plan.operands import as_rows, present
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_head_parameters, check_like_x, check_state
from .examples import Data
from .operator import Case, Operator, Prepared, define, in_a_row, widened

_SIMDGROUPS = 8


@dataclass(frozen=True)
class StateSpaceProblem(Problem):
    """The operands are the tensors, in the schema's order."""

    dtype: torch.dtype
    parameter_dtype: torch.dtype
    state_shape: tuple[int, ...]
    groups: int
    # From sequence to sequence: of x, the time steps, `inward` and `outward`.
    strides: tuple[int, ...] = (0,) * 4

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        batch, heads, head_size, size = self.state_shape
        rows = batch * heads * head_size
        types = (METAL_TYPES[self.dtype], METAL_TYPES[self.parameter_dtype])
        launch = Launch(
            Kernel("state_space_step", (*types, _SIMDGROUPS), _SIMDGROUPS * LANES),
            divide_up(rows, _SIMDGROUPS),
            tuple(range(9)),
            (rows, heads, head_size, size, heads // self.groups, *self.strides),
        )
        return Plan((Allocation((batch, heads * head_size), self.dtype),), (launch,) * (rows > 0))


@dataclass(eq=False)
class StateSpaceStep(Operator):
    """For each head, with its part of x and a state S of `[head size, N]`:

        dt = softplus(time_step + step_bias)
        S = S * exp(-exp(log_rate) * dt) + dt * outer(x, inward)
        y = S @ outward + skip * x

    A row of `inward` or `outward`, Mamba's B and C, has N values for each group of heads.
    """

    name, writes = "_state_space_step", ("state",)

    x: Tensor
    state: Tensor
    time_step: Tensor
    inward: Tensor
    outward: Tensor
    log_rate: Tensor
    step_bias: Tensor
    skip: Tensor

    def check(self) -> Allocation:
        x, state, inward = self.x, self.state, self.inward
        check_float_dtype(x.dtype, "x")
        if state.dim() != 4 or 0 in state.shape[1:]:
            raise ValueError(
                f"the state must have shape [batch, heads, head size, N], got {list(state.shape)}"
            )
        batch, heads, head_size, size = state.shape
        check_state(x, state, torch.float32, state.shape)
        check_like_x(x, x, "x", (batch, heads * head_size))
        check_like_x(x, self.time_step, "time_step", (batch, heads))
        groups = max(1, inward.shape[-1] // size if inward.dim() else 0)
        if heads % groups:
            raise ValueError(f"{heads} heads cannot form {groups} groups")
        check_like_x(x, inward, "inward", (batch, groups * size))
        check_like_x(x, self.outward, "outward", inward.shape)
        parameters = {"log_rate": self.log_rate, "step_bias": self.step_bias, "skip": self.skip}
        check_head_parameters(x, heads, **parameters)
        return Allocation(x.shape, x.dtype)

    def reference(self) -> Tensor:
        state, (_, heads, head_size, size) = self.state, self.state.shape
        group = heads * size // self.inward.shape[1]
        x = widened(self.x).unflatten(1, (heads, head_size))
        inward, outward = (
            widened(rows).unflatten(1, (-1, 1, size)).repeat_interleave(group, dim=1)
            for rows in (self.inward, self.outward)
        )
        time_step = F.softplus(widened(self.time_step) + self.step_bias)
        state *= (-widened(self.log_rate).exp() * time_step).exp()[..., None, None]
        state += (time_step[..., None] * x)[..., None] * inward
        y: Tensor = (state * outward).sum(-1) + self.skip[:, None] * x
        return y.flatten(1).to(self.x.dtype)

    def prepare(self) -> Prepared:
        given = (self.x, self.time_step, self.inward, self.outward)
        x, *others = rows = [as_rows(tensor, tensor.element_size()) for tensor in given]
        problem = StateSpaceProblem(
            *(self.x.dtype, self.log_rate.dtype, tuple(self.state.shape)),
            self.inward.shape[1] // self.state.shape[3],
            tuple(each.stride for each in rows),
        )
        parameters = present(self.log_rate, self.step_bias, self.skip)
        return problem, [x.tensor, self.state, *(each.tensor for each in others), *parameters]

    def outcome(self, result: Tensor) -> Tensor:
        return in_a_row(result, self.state)

    @classmethod
    def example(cls, problem: StateSpaceProblem, geometry: None) -> Self:
        data, size = Data(problem.dtype), 4 * LANES + 5
        return cls(
            *(data.normal(2, 6 * 3), Data().normal(2, 6, 3, size), data.normal(2, 6)),
            *(data.normal(2, 2 * size), data.normal(2, 2 * size)),
            *Data(problem.parameter_dtype).normal(3, 6),
        )

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("state space", StateSpaceProblem(dtype, dtype, (1, 64, 64, 128), groups=8))


state_space_step = define(StateSpaceStep)
