"""Choosing each sequence's next token, greedily or by sampling, with no wait for the device.

Sampling is a race: the token with the highest probability over its own Exp(1) draw wins, as in
`torch.multinomial`. The filters are transformers' temperature, top-k, top-p and min-p, in that
order. Top-k keeps every tie with the k-th logit. Top-p keeps only as many of a tie as it needs,
from the highest token down, as transformers does when its sort is stable.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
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
)
from .._plan.operands import as_rows, present
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_layout
from .examples import CPU, Data
from .operator import Case, Operator, Prepared, define, widened

# The kernels repeat these, in shaders/choosing.h, shaders/draw.h and csrc/cpu/ops/choosing.h.
LARGEST_VOCABULARY = 1 << 20
NO_TOKEN = -1
_LEAST_NOISE = 1e-30
_SIMDGROUPS = 8
_THREADS = _SIMDGROUPS * LANES
_BLOCK = 4 * LANES

_GREEDY_LOADS = 8


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def check(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {self.temperature}")
        if self.top_k < 0:
            raise ValueError(f"top_k must be positive, or 0 for none, got {self.top_k}")
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {share}")

    def params(self, vocabulary: int) -> tuple[int, ...]:
        """As in shaders/draw.h."""
        limits = torch.finfo(torch.float32)
        return (
            float_param(min(max(1 / self.temperature, limits.tiny), limits.max)),
            self.top_k if self.top_k < vocabulary else 0,
            float_param(self.top_p),
            float_param(-self.temperature * math.log(self.min_p) if self.min_p else math.inf),
        )

    def draw(self, logits: Tensor, noise: Tensor) -> Tensor:
        ascending, tokens = logits.sort(stable=True)
        top = ascending[:, -1:]
        weights = ((ascending - top) / self.temperature).exp()
        if 0 < self.top_k < logits.shape[1]:
            weights = weights * (ascending >= ascending[:, -self.top_k, None])
        if self.top_p < 1:
            mass = weights.cumsum(-1)
            is_kept = mass > (1 - self.top_p) * mass[:, -1:]
            is_kept[:, -1] = True
            weights = weights * is_kept
        weights = torch.empty_like(weights).scatter_(-1, tokens, weights * (weights >= self.min_p))
        winners = (weights / noise.clamp_min(_LEAST_NOISE)).argmax(-1)
        return winners.where(logits.amax(-1).isfinite(), NO_TOKEN)


@dataclass(frozen=True)
class ChooseProblem(Problem):
    """The operands are the logits, `chosen`, the end tokens if any, and the noise if sampling."""

    dtype: torch.dtype
    rows: int
    vocabulary: int
    stride: int
    ends: int = 0
    padding: int = -1
    sampling: Sampling | None = None

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        """Many threadgroups summarise a row, and then one chooses."""
        rows, dtype = self.rows, METAL_TYPES[self.dtype]
        # Every buffer must be bound, so `chosen` stands in for missing end tokens.
        logits, chosen, ends = 0, 1, 2 if self.ends else 1
        params: tuple[int, ...] = (rows, self.vocabulary, self.stride, self.ends, self.padding)
        scratch: list[tuple[int, ...]]
        if self.sampling is None:
            tiles = divide_up(self.vocabulary, _GREEDY_LOADS * _THREADS)
            scratch, bests, params = [(rows, tiles, 2)], ends + 2, (*params, tiles)
            summarise = Kernel("greedy_tiles", (dtype, _GREEDY_LOADS), _THREADS)
            launches = (
                Launch(summarise, rows * tiles, (logits, bests), params),
                Launch(_last_kernel("greedy_token"), rows, (bests, chosen, ends), params),
            )
        else:
            tiles = divide_up(self.vocabulary, _SIMDGROUPS * _BLOCK)
            blocks, noise = tiles * _SIMDGROUPS, ends + 1
            scratch = [(rows, blocks, _BLOCK), (rows, blocks), (rows, blocks, 4)]
            shared = (noise, *range(noise + 2, noise + 2 + len(scratch)))
            params = (*params, tiles, *self.sampling.params(self.vocabulary))
            summarise = Kernel("draw_blocks", (dtype,), _THREADS)
            launches = (
                Launch(summarise, rows * tiles, (logits, *shared), params),
                Launch(_last_kernel("draw_token"), rows, (*shared, chosen, ends), params),
            )
        allocations = (Allocation(shape, torch.int32) for shape in scratch)
        return Plan((Allocation((0,), torch.int64), *allocations), launches if rows else ())


def _last_kernel(family: str) -> Kernel:
    return Kernel(family, (METAL_TYPES[torch.int64],), _THREADS)


@dataclass(eq=False)
class Choose(Operator):
    """A row that cannot be sampled, for a NaN, +inf or no finite logit, ends with `NO_TOKEN`.

    That holds for a sequence that had already ended too, since `torch.multinomial` would raise.
    """

    name, writes = "_choose", ("chosen",)

    logits: Tensor
    # int64 [2, batch]: each sequence's new token, and whether it has ended.
    chosen: Tensor
    # int64 [n]: the tokens that end a sequence.
    ends: Tensor | None = None
    # Unless negative, the token of a sequence that had already ended.
    padding: int = -1
    # float32 draws from Exp(1), one for each logit. Without it the choice is greedy.
    noise: Tensor | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p)

    def check(self) -> Allocation:
        logits, ends = self.logits, self.ends
        check_float_dtype(logits.dtype, "logits")
        if logits.dim() != 2 or not 0 < logits.shape[1] <= LARGEST_VOCABULARY:
            raise ValueError(
                f"logits must have shape [batch, V], with V from 1 to {LARGEST_VOCABULARY}; "
                f"got {list(logits.shape)}"
            )
        for what, tensor in (("chosen", self.chosen), ("ends", ends), ("noise", self.noise)):
            if tensor is not None and tensor.device != logits.device:
                raise ValueError(f"{what} is on {tensor.device} but logits is on {logits.device}")
        check_layout(self.chosen, "chosen", torch.int64, (2, logits.shape[0]))
        if not self.chosen.is_contiguous():
            raise ValueError("chosen must be contiguous, since it is written in place")
        if ends is not None:
            check_layout(ends, "ends", torch.int64, (max(1, ends.numel()),))
        if self.noise is not None:
            check_layout(self.noise, "noise", torch.float32, logits.shape)
            self.sampling.check()
        return Allocation((0,), torch.int64)

    def reference(self) -> Tensor:
        logits, has_ended = widened(self.logits), self.chosen[1] != 0
        tokens = logits.argmax(-1) if self.noise is None else self.sampling.draw(logits, self.noise)
        has_failed = tokens == NO_TOKEN
        if self.padding >= 0:
            tokens = tokens.masked_fill(has_ended & ~has_failed, self.padding)
        if self.ends is not None:
            has_ended |= (tokens[:, None] == self.ends).any(-1)
        self.chosen[0], self.chosen[1] = tokens, has_ended | has_failed
        return self.chosen.new_empty(0)

    def prepare(self) -> Prepared:
        logits = as_rows(self.logits, self.logits.element_size())
        problem = ChooseProblem(
            self.logits.dtype,
            logits.count,
            self.logits.shape[1],
            logits.stride,
            0 if self.ends is None else len(self.ends),
            self.padding,
            None if self.noise is None else self.sampling,
        )
        return problem, [logits.tensor, self.chosen, *present(self.ends, self.noise)]

    def outcome(self, result: Tensor) -> Tensor:
        return self.chosen

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        return 0.0

    @classmethod
    def example(cls, problem: ChooseProblem, geometry: None) -> Self:
        data = Data(problem.dtype)
        logits = data.normal(8, 2100)
        # The first sequence meets an end token, and the second has already ended.
        logits[0, -1], ends = 30, torch.tensor([5, 2099], device=CPU)
        chosen = torch.zeros(2, 8, dtype=torch.int64, device=CPU)
        chosen[1, 1] = 1
        if problem.sampling is None:
            return cls(logits, chosen, ends, 7)
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_(generator=data.generator)
        return cls(logits, chosen, ends, 7, noise, *Sampling(0.8, 12, 0.6, 0.3))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("greedy", ChooseProblem(dtype, 1, 32000, 0))
        yield Case("sampling", ChooseProblem(dtype, 1, 32000, 0, sampling=Sampling()))


choose = define(Choose)
