"""The gated delta rule, the linear attention of Qwen3.5, for one token or a prompt."""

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
    RUN_VALUES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    float_param,
)
from .._plan.operands import (
    WIDE_LOAD_BYTES,
    StridedRows,
    dense,
    present,
    starts_aligned,
    strided_rows,
)
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_count, check_float_dtype, check_head_parameters, check_like_x, check_state
from .examples import CPU, Data
from .operator import Case, Operator, Prepared, counted_tokens, define, in_a_row, widened

# What is added to the squared length of a query or a key.
_EPS = 1e-6
# As in gated_delta.metal.
_ROWS, _COLUMNS = RUN_VALUES, 2
_SIMDGROUPS = 8
_SMALL_TEAM, _LARGE_TEAM = 16, 32
_LARGEST_HEAD = _ROWS * _LARGE_TEAM


def serves_heads(key_size: int, value_size: int) -> bool:
    sizes = (key_size, value_size)
    return key_size <= _LARGEST_HEAD and all(s > 0 and s % RUN_VALUES == 0 for s in sizes)


@dataclass(frozen=True)
class GatedDeltaProblem(Problem):
    """The operands are the tensors, in the schema's order."""

    dtype: torch.dtype
    parameter_dtype: torch.dtype
    decay: StridedRows
    strength: StridedRows
    key_size: int
    value_size: int
    has_count: bool = False

    @property
    def team(self) -> int:
        return _SMALL_TEAM if self.key_size <= _SMALL_TEAM * _ROWS else _LARGE_TEAM

    @property
    def teams(self) -> int:
        return _SIMDGROUPS * LANES // self.team

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        (batch, tokens, key_heads), group = self.decay.sizes, self.decay.width
        out = Allocation((batch, tokens, key_heads, group, self.value_size), self.dtype)
        if 0 in out.shape:
            return Plan((out,), ())
        types = (METAL_TYPES[self.dtype], METAL_TYPES[self.parameter_dtype])
        sizes = (tokens, key_heads, group, self.key_size, self.value_size)
        launch = Launch(
            Kernel("gated_delta", (*types, self.team, _SIMDGROUPS), _SIMDGROUPS * LANES),
            batch * key_heads * group * divide_up(self.value_size, self.teams * _COLUMNS),
            # The result stands in for a missing count.
            (*range(7), 6 + self.has_count),
            (
                *sizes,
                *self.decay.params,
                *self.strength.params,
                float_param(_EPS),
                int(self.has_count),
            ),
        )
        return Plan((out,), (launch,))


@dataclass(eq=False)
class GatedDelta(Operator):
    """For each token and value head, with q and k scaled to length 1 and a state S of `[Dk, Dv]`:

        S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
        S += outer(k, sigmoid(strength) * (v - k @ S))
        y = q @ S / sqrt(Dk)

    A row of `qkv` holds a token's queries, keys and values. `decay` and `strength` are
    `[batch, tokens, key heads, value heads to each]`, and the result has Dv after those.
    `count` is as in `ShortConv`.
    """

    name, writes = "_gated_delta", ("state",)

    qkv: Tensor
    state: Tensor
    decay: Tensor
    strength: Tensor
    log_rate: Tensor
    decay_bias: Tensor
    count: Tensor | None = None

    def check(self) -> Allocation:
        qkv, state, decay = self.qkv, self.state, self.decay
        check_float_dtype(qkv.dtype, "qkv")
        if decay.dim() != 4 or state.dim() != 4:
            raise ValueError(
                "decay must have shape [batch, tokens, key heads, value heads to each], and the "
                f"state [batch, value heads, Dk, Dv]; got {list(decay.shape)} and "
                f"{list(state.shape)}"
            )
        (batch, tokens, key_heads, group), (key_size, value_size) = decay.shape, state.shape[2:]
        if not serves_heads(key_size, value_size):
            raise ValueError(
                f"head sizes must be multiples of {RUN_VALUES}, and a key's at most "
                f"{_LARGEST_HEAD}; got {key_size} and {value_size}"
            )
        width = key_heads * (2 * key_size + group * value_size)
        check_like_x(qkv, qkv, "qkv", (batch, tokens, width))
        check_state(qkv, state, torch.float32, (batch, key_heads * group, key_size, value_size))
        check_like_x(qkv, decay, "decay", decay.shape)
        check_like_x(qkv, self.strength, "strength", decay.shape)
        parameters = {"log_rate": self.log_rate, "decay_bias": self.decay_bias}
        check_head_parameters(qkv, key_heads * group, **parameters)
        check_count(qkv, self.count)
        return Allocation((*decay.shape, value_size), qkv.dtype)

    def reference(self) -> Tensor:
        (_, tokens, *heads), (key_size, value_size) = self.decay.shape, self.state.shape[2:]
        key_width = heads[0] * key_size
        *vectors, values = widened(self.qkv).tensor_split([key_width, 2 * key_width], dim=-1)
        queries, keys = (
            x * (x.square().sum(-1, keepdim=True) + _EPS).rsqrt()
            for x in (x.unflatten(-1, (heads[0], 1, key_size)) for x in vectors)
        )
        values = values.unflatten(-1, (*heads, value_size))
        rate, bias = widened(self.log_rate).exp().view(heads), self.decay_bias.view(heads)
        fades = (-rate * F.softplus(widened(self.decay) + bias)).exp()
        strengths = widened(self.strength).sigmoid()

        state, y = self.state.unflatten(1, heads), values.new_empty(values.shape)
        counted = counted_tokens(self.count, tokens)
        for t in range(tokens):
            if t == counted:
                state = state.clone()
            key, query = keys[:, t, ..., None], queries[:, t, ..., None]
            state *= fades[:, t, ..., None, None]
            change = strengths[:, t, ..., None] * (values[:, t] - (key * state).sum(-2))
            state += key * change[..., None, :]
            y[:, t] = (query * state).sum(-2)
        scaled: Tensor = y * key_size**-0.5
        return scaled.to(self.qkv.dtype)

    def prepare(self) -> Prepared:
        if not starts_aligned(self.state):
            raise ValueError(f"the state must start at a multiple of {WIDE_LOAD_BYTES} bytes")
        (decay, decays), (strength, strengths) = map(strided_rows, (self.decay, self.strength))
        dtypes, (_, _, key_size, value_size) = (decay.dtype, self.log_rate.dtype), self.state.shape
        problem = GatedDeltaProblem(
            *dtypes, decays, strengths, key_size, value_size, self.count is not None
        )
        parameters = present(self.log_rate, self.decay_bias, self.count)
        return problem, [dense(self.qkv, wide=True), self.state, decay, strength, *parameters]

    def outcome(self, result: Tensor) -> Tensor:
        # The result is brought to the state's size, so that neither hides an error in the other.
        return in_a_row(result.double() * self.state.shape[2], self.state)

    @classmethod
    def example(cls, problem: GatedDeltaProblem, geometry: None) -> Self:
        data, parameters = Data(problem.dtype), Data(problem.parameter_dtype).normal(2, 4)
        key_size, value_size = problem.key_size, problem.teams * _COLUMNS + RUN_VALUES
        gates = (1, problem.teams + 3, 2, 2)
        return cls(
            data.normal(*gates[:2], 4 * (key_size + value_size)),
            Data().normal(1, 4, key_size, value_size),
            *(data.normal(*gates), data.normal(*gates), parameters[0] - 3, parameters[1]),
            torch.tensor([problem.teams + 1], device=CPU),
        )

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        gates = StridedRows.adjacent(16, 2)
        yield Case("delta rule", GatedDeltaProblem(dtype, dtype, gates, gates, 128, 128))


gated_delta = define(GatedDelta)
