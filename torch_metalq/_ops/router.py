"""A router's choice of experts: the top k of its logits, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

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
    float_param,
    power_of_two_from,
)
from .._plan.operands import present
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype
from .examples import CPU, Data
from .experts import check_expert_count
from .operator import Case, Operator, Prepared, define, widened

# With their names in route.metal.
SCORINGS = {"none": "NoScoring", "softmax": "SoftmaxScoring", "sigmoid": "SigmoidScoring"}
MOST_GROUPS = LANES


class Biasing(NamedTuple):
    dtype: torch.dtype
    eps: float = 0.0


@dataclass(frozen=True)
class RouteProblem(Problem):
    """The operands are the logits, the ids, any bias, and any scales of the experts."""

    logits_dtype: torch.dtype
    dtype: torch.dtype
    tokens: int
    experts: int
    top_k: int
    scoring: str
    normalize: bool
    biasing: Biasing | None = None
    scales_dtype: torch.dtype | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        # The logits stand in for what is absent.
        has_bias, has_scales = self.biasing is not None, self.scales_dtype is not None
        bias_dtype, eps = self.biasing or Biasing(self.logits_dtype)
        dtypes = (self.logits_dtype, bias_dtype, self.scales_dtype or self.logits_dtype, self.dtype)
        arguments: tuple[str | int, ...] = (
            *(SCORINGS[self.scoring], self.normalize, has_bias),
            *(METAL_TYPES[dtype] for dtype in dtypes),
            power_of_two_from(divide_up(self.experts, LANES)),
        )
        y = 2 + has_bias + has_scales
        launch = Launch(
            Kernel("route", arguments, LANES),
            self.tokens,
            (0, 1, 2 if has_bias else 0, y - 1 if has_scales else 0, y),
            (
                *(self.experts, self.top_k),
                *(self.groups, self.experts // self.groups, self.top_groups),
                *(float_param(eps), float_param(self.scale), int(has_scales)),
            ),
        )
        out = Allocation((self.tokens, self.top_k), self.dtype)
        return Plan((out,), (launch,) if self.tokens else ())


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    top, ids = values.sort(dim=-1, descending=True, stable=True)
    return top[..., :count], ids[..., :count]


@dataclass(eq=False)
class Route(Operator):
    """Writes the ids of each token's k largest logits, and returns their weights.

    The largest comes first. NaN counts as the largest, and the lowest id wins a tie. Each weight is
    multiplied in the end by `scale`, and by its entry in `expert_scales`.

    With a `bias`, experts are chosen by their sigmoid plus that, from the `top_groups` groups whose
    best two sum highest. The weights leave the bias out, and `eps` joins the sum that divides them.
    A softmax may have groups too. Each then counts as its best logit.
    """

    name, writes = "_route", ("ids",)

    logits: Tensor
    ids: Tensor
    scoring: str
    normalize: bool
    dtype: torch.dtype
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    eps: float = 0.0
    expert_scales: Tensor | None = None
    scale: float = 1.0

    def _check_options(self, experts: int) -> None:
        for name, tensor in (("bias", self.bias), ("expert_scales", self.expert_scales)):
            if tensor is None:
                continue
            check_float_dtype(tensor.dtype, name)
            if (tensor.device, tensor.shape) != (self.logits.device, (experts,)):
                raise ValueError(
                    f"{name} must have shape [{experts}] and be on {self.logits.device}; "
                    f"got {list(tensor.shape)} on {tensor.device}"
                )
        groups, top_groups = self.groups, self.top_groups
        if self.bias is None and self.eps:
            raise ValueError("eps needs a bias")
        if self.bias is None and groups != 1 and self.scoring != "softmax":
            raise ValueError(f"groups need a bias or a softmax, got {self.scoring!r} scoring")
        if self.bias is not None and self.scoring != "sigmoid":
            raise ValueError(f"a bias needs sigmoid scoring, got {self.scoring!r}")
        is_even = groups == 1 or (1 < groups < experts and experts % groups == 0)
        if not (is_even and 1 <= top_groups <= groups <= MOST_GROUPS):
            raise ValueError(
                f"cannot keep {top_groups} of {groups} groups of {experts} experts: there must be "
                f"at most {MOST_GROUPS}, of the same size, with two or more in each"
            )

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
        self._check_options(experts)
        return Allocation(ids.shape, self.dtype)

    def _best(self, merits: Tensor, counted: int) -> tuple[Tensor, Tensor]:
        """Of the groups whose `counted` best sum highest."""
        merits = merits.unflatten(1, (self.groups, -1))
        _, best = _largest(_largest(merits, counted)[0].sum(-1), self.top_groups)
        is_out = torch.ones_like(merits[..., 0], dtype=torch.bool).scatter(1, best, False)
        merits = merits.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        return _largest(merits, self.ids.shape[1])

    def _by_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        top, ids = self._best(logits, 1)
        if self.scoring == "softmax":
            summed = top if self.normalize else logits
            weights = (top - top[:, :1]).exp() / (summed - top[:, :1]).exp().sum(-1, keepdim=True)
        elif self.scoring == "sigmoid":
            weights = F.logsigmoid(top).softmax(-1) if self.normalize else top.sigmoid()
        else:
            weights = top / top.sum(-1, keepdim=True) if self.normalize else top
        return weights, ids

    def _by_biased_scores(self, scores: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        _, ids = self._best(scores + bias, 2)
        top = scores.gather(-1, ids)
        return top / (top.sum(-1, keepdim=True) + self.eps) if self.normalize else top, ids

    def reference(self) -> Tensor:
        logits = widened(self.logits)
        if self.bias is None:
            weights, ids = self._by_logits(logits)
        else:
            weights, ids = self._by_biased_scores(logits.sigmoid(), self.bias)
        self.ids.copy_(ids)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[ids]
        return (weights * self.scale).to(self.dtype).contiguous()

    def prepare(self) -> Prepared:
        logits, (tokens, top_k) = self.logits.contiguous(), self.ids.shape
        bias, scales = self.bias, self.expert_scales
        problem = RouteProblem(
            *(logits.dtype, self.dtype, tokens, logits.shape[1], top_k),
            *(self.scoring, self.normalize),
            None if bias is None else Biasing(bias.dtype, self.eps),
            None if scales is None else scales.dtype,
            self.scale,
            self.groups,
            self.top_groups,
        )
        return problem, [logits, self.ids, *present(bias, scales)]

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
        call = cls(logits.to(problem.logits_dtype), ids, *settings, scale=0.75)
        call.groups, call.top_groups = problem.groups, problem.top_groups
        if problem.biasing:
            call.bias = Data(problem.biasing.dtype).normal(problem.experts).flip(0) / 4
            call.eps = 0.5
        if problem.scales_dtype:
            call.expert_scales = Data(problem.scales_dtype).normal(problem.experts).exp()
        return call

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("route", RouteProblem(dtype, dtype, 1, 128, 8, "softmax", True))
        options = (Biasing(torch.float32), dtype, 1.0, 8, 4)
        yield Case("groups", RouteProblem(dtype, dtype, 1, 256, 8, "sigmoid", True, *options))


route = define(Route)
