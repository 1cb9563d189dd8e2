"""The short causal convolution of a recurrent layer, for one token or a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format
from .._plan.launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .._plan.operands import present, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_count, check_float_dtype, check_like_x, check_state
from .examples import CPU, Data
from .operator import Case, Operator, Prepared, counted_tokens, define, in_a_row, widened

# A thread of a prompt takes this many tokens, so that only the first thread reaches the state.
MOST_TAPS = 8
_THREADS = 128


@dataclass(frozen=True)
class ShortConvProblem(Problem):
    """The operands are x, the state, the weight, and any bias and count."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    taps: int
    # Of x, from sequence to sequence and from token to token.
    strides: tuple[int, ...] = (0, 0)
    has_bias: bool = False
    silu: bool = False
    has_count: bool = False

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        batch, tokens, channels = self.shape
        together = 1 if tokens == 1 else MOST_TAPS
        arguments = (METAL_TYPES[self.dtype], self.taps, together, _THREADS)
        # The weight stands in for a missing bias, and the result for a missing count.
        bias = 2 + self.has_bias
        flags = (self.has_bias, self.silu, self.has_count)
        launch = Launch(
            Kernel("short_conv", arguments, _THREADS),
            batch * divide_up(tokens, together) * divide_up(channels, _THREADS),
            (0, 1, 2, bias, bias + 1, bias + 1 + self.has_count),
            (tokens, channels, *self.strides, *map(int, flags)),
        )
        return Plan((Allocation(self.shape, self.dtype),), (launch,) if launch.groups else ())


@dataclass(eq=False)
class ShortConv(Operator):
    """Each channel of x, `[batch, tokens, channels]`, by its own taps, `[channels, 1, taps]`.

    The state holds each channel's latest inputs, `[batch, channels, taps]`, and moves on with x.
    With `count`, only that many tokens enter the state, and the result is the same as without it.
    If x has not that many, the state stays: the CPU raises and a GPU gives NaN.
    """

    name, writes = "_short_conv", ("state",)

    x: Tensor
    state: Tensor
    weight: Tensor
    bias: Tensor | None = None
    silu: bool = False
    count: Tensor | None = None

    def check(self) -> Allocation:
        x, weight = self.x, self.weight
        check_float_dtype(x.dtype, "x")
        if x.dim() != 3:
            raise ValueError(f"x must have shape [batch, tokens, channels], got {list(x.shape)}")
        batch, _, channels = x.shape
        if weight.dim() != 3 or not 0 < weight.shape[2] <= MOST_TAPS:
            raise ValueError(
                f"weight must have shape [{channels}, 1, taps], with from 1 to {MOST_TAPS} taps; "
                f"got {list(weight.shape)}"
            )
        taps = weight.shape[2]
        check_like_x(x, weight, "weight", (channels, 1, taps))
        check_state(x, self.state, x.dtype, (batch, channels, taps))
        if self.bias is not None:
            check_like_x(x, self.bias, "bias", (channels,))
        check_count(x, self.count)
        return Allocation(x.shape, x.dtype)

    def reference(self) -> Tensor:
        tokens, inputs = self.x.shape[1], torch.cat([self.state, self.x.mT], dim=-1)
        self.state.copy_(inputs.narrow(-1, counted_tokens(self.count, tokens), self.state.shape[2]))
        taps = enumerate(widened(self.weight).unbind(-1), start=1)
        y = torch.stack([tap * inputs[..., i : i + tokens] for i, tap in taps]).sum(0).mT
        y = y if self.bias is None else y + self.bias
        return (F.silu(y) if self.silu else y).to(self.x.dtype).contiguous()

    def prepare(self) -> Prepared:
        x, rows = strided_rows(self.x)
        taps, has_bias = self.weight.shape[2], self.bias is not None
        problem = ShortConvProblem(
            x.dtype,
            tuple(x.shape),
            taps,
            rows.strides[1:],
            has_bias,
            self.silu,
            self.count is not None,
        )
        return problem, [x, self.state, *present(self.weight, self.bias, self.count)]

    def outcome(self, result: Tensor) -> Tensor:
        return in_a_row(result, self.state)

    @classmethod
    def example(cls, problem: ShortConvProblem, geometry: None) -> Self:
        data, channels, taps = Data(problem.dtype), _THREADS + 3, problem.taps
        x = data.normal(2, 1 if problem.shape[1] == 1 else MOST_TAPS + 3, channels)
        state, weight = data.normal(2, channels, taps), data.normal(channels, 1, taps)
        count = torch.tensor([max(1, x.shape[1] - 2)], device=CPU)
        return cls(x, state, weight, data.normal(channels), True, count)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("convolution", ShortConvProblem(dtype, (1, 512, 8192), taps=4))


short_conv = define(ShortConv)
