"""A router's choice of experts: the top k of its logits, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format
from .._plan.launch import (
    LANES,
    METAL_TYPES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    power_of_two_from,
)
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype
from .examples import CPU, Data
from .experts import check_expert_count
from .operator import Case, Operator, Prepared, define, widened

# With their names in route.metal.
SCORINGS = {"none": "NoScoring", "softmax": "SoftmaxScoring", "sigmoid": "SigmoidScoring"}


@dataclass(frozen=True)
class RouteProblem(Problem):
    """The operands are the logits and the ids."""

    logits_dtype: torch.dtype
    dtype: torch.dtype
    tokens: int
    experts: int
    top_k: int
    scoring: str
    normalize: bool

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        arguments = (
            *(SCORINGS[self.scoring], self.normalize),
            *(METAL_TYPES[self.logits_dtype], METAL_TYPES[self.dtype]),
            power_of_two_from(divide_up(self.experts, LANES)),
        )
        kernel = Kernel("route", arguments, LANES)
        launch = Launch(kernel, self.tokens, (0, 1, 2), (self.experts, self.top_k))
        out = Allocation((self.tokens, self.top_k), self.dtype)
        return Plan((out,), (launch,) if self.tokens else ())


@dataclass(eq=False)
class Route(Operator):
    """Writes the ids of each token's k largest logits, and returns their weights.

    The largest comes first. NaN counts as the largest, and the lowest id wins a tie.
    """

    name, writes = "_route", ("ids",)

    logits: Tensor
    ids: Tensor
    scoring: str
    normalize: bool
    dtype: torch.dtype

    def check(self) -> Allocation:
        logits, ids = self.logits, self.ids
        check_float_dtype(logits.dtype, "logits")
        check_float_dtype(self.dtype, "dtype")
        if logits.dim() != 2:
            raise ValueError(f"logits must have shape [tokens, experts], got {list(logits.shape)}")
        tokens, experts = logits.shape
        check_expert_count(experts)
        if ids.device != logits.device:
            raise ValueError(f"ids is on {ids.device} but logits is on {logits.device}")
        if ids.dtype != torch.int64:
            raise TypeError(f"ids must be int64, got {ids.dtype}")
        if ids.dim() != 2 or ids.shape[0] != tokens or not 1 <= ids.shape[1] <= experts:
            raise ValueError(
                f"ids must have shape [{tokens}, k], with k from 1 to {experts}; "
                f"got {list(ids.shape)}"
            )
        if not ids.is_contiguous():
            raise ValueError("ids must be contiguous, because it is written in place")
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}; got {self.scoring!r}")
        return Allocation(ids.shape, self.dtype)

    def reference(self) -> Tensor:
        logits = widened(self.logits)
        ordered = logits.sort(dim=-1, descending=True, stable=True)
        top, ids = (part[:, : self.ids.shape[1]] for part in ordered)
        self.ids.copy_(ids)
        if self.scoring == "softmax":
            weights = top.softmax(-1) if self.normalize else logits.softmax(-1).gather(-1, ids)
        elif self.scoring == "sigmoid":
            weights = F.logsigmoid(top).softmax(-1) if self.normalize else top.sigmoid()
        else:
            weights = top / top.sum(-1, keepdim=True) if self.normalize else top
        return weights.to(self.dtype).contiguous()

    def prepare(self) -> Prepared:
        logits, (tokens, top_k) = self.logits.contiguous(), self.ids.shape
        problem = RouteProblem(
            logits.dtype, self.dtype, tokens, logits.shape[1], top_k, self.scoring, self.normalize
        )
        return problem, [logits, self.ids]

    def outcome(self, result: Tensor) -> Tensor:
        # The ids are brought to the weights' size, so that neither hides an error in the other.
        weights = result.double()
        return torch.cat([weights, self.ids.double().cos() * weights.mean()])

    @classmethod
    def example(cls, problem: RouteProblem, geometry: None) -> Self:
        # Rounding makes ties.
        logits = (4 * Data().normal(3, problem.experts)).round().abs() / 4 + 0.25
        ids = torch.zeros(3, problem.top_k, dtype=torch.int64, device=CPU)
        settings = (problem.scoring, problem.normalize, problem.dtype)
        return cls(logits.to(problem.logits_dtype), ids, *settings)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("route", RouteProblem(dtype, dtype, 1, 128, 8, "softmax", True))


route = define(Route)
