"""The ops on any runtime that can launch the shaders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from .._formats import Format
from .._plan import (
    GROUP_VALUES,
    AppendProblem,
    AttentionProblem,
    CacheLayout,
    Geometry,
    GroupedProblem,
    JointProblem,
    LinearProblem,
    MoeProblem,
    NormKind,
    NormProblem,
    Plan,
    Problem,
    Profile,
    ReadProblem,
    Residual,
    RotaryProblem,
    RowsProblem,
    plan_for,
)
from .expert_problems import (
    choices_of,
    combine_call,
    expert_matrix,
    grouped_wave_call,
    moe_wave_call,
)
from .interface import Experts, Norm, PackedCache, Projection, Scoring
from .operands import (
    WIDE_LOAD_BYTES,
    Rows,
    activation_rows,
    as_rows,
    dense,
    strided_rows,
    weight_rows,
)
from .reference import ReferenceBackend

# A Metal 4 tensor has rows that do not overlap, and 32-bit offsets.
_LARGEST_TOKEN_STRIDE = 1 << 24
_LAST_RESORT = ReferenceBackend()


class Runtime(Protocol):
    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        """Compile what is new in the plan and enqueue its launches."""


def _products(
    x: Tensor, parts: Sequence[Projection]
) -> tuple[tuple[LinearProblem, ...], list[Tensor], list[Tensor]]:
    """A problem for each part; x and the weights; and the biases that there are."""
    weights, widths, wides = zip(*(weight_rows(*part[:2]) for part in parts), strict=True)
    wide = any(wides)
    if wide and not all(wides):
        weights = tuple(as_rows(weight.tensor, WIDE_LOAD_BYTES) for weight in weights)
    tokens = activation_rows(x, wide)
    if tokens.count > 1 and not widths[0] <= tokens.stride <= _LARGEST_TOKEN_STRIDE:
        tokens = activation_rows(x.contiguous(), wide)
    problems = tuple(
        LinearProblem(
            format=part.format,
            dtype=x.dtype,
            out_shape=(*x.shape[:-1], weight.count),
            tokens=tokens.count,
            rows=weight.count,
            width=widths[0],
            x_stride=tokens.stride,
            weight_stride=weight.stride,
            has_bias=part.bias is not None,
            wide=wide,
        )
        for part, weight in zip(parts, weights, strict=True)
    )
    biases = _present(*(part.bias for part in parts))
    return problems, [tokens.tensor, *(weight.tensor for weight in weights)], biases


def _joint(
    x: Tensor, parts: Sequence[Projection], activation: str | None, norm: Norm | None
) -> tuple[JointProblem, list[Tensor]]:
    problems, operands, biases = _products(x, parts)
    if norm is None:
        return JointProblem(problems, activation, None), operands + biases
    weight = dense(norm.weight, problems[0].wide)
    return JointProblem(problems, activation, NormKind(*norm[1:])), [*operands, *biases, weight]


def _layout(cache: PackedCache) -> CacheLayout:
    _, heads, capacity, _ = cache.scales.shape
    size = cache.rotation.shape[-1]
    key_bits, value_bits = (8 * codes.shape[-1] // size for codes in cache[:2])
    return CacheLayout(heads, capacity, size, key_bits, value_bits, cache.centroids.dim() == 2)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors if tensor is not None]


@dataclass(frozen=True)
class ShaderBackend:
    name: str
    runtime: Runtime
    profile: Profile
    # Overrides the planner's choice for a product, and is not vetted.
    geometry: Geometry | None = None
    # Gives a plan whose kernels are known to work on this GPU, or None if there is none.
    vetted_plan: Callable[[Problem], Plan | None] | None = None

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor:
        (problem,), operands, biases = _products(x, [Projection(packed, format, bias)])
        y = self._run(problem, operands + biases)
        return _LAST_RESORT.linear(x, packed, format, bias) if y is None else y

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor:
        (problem,), operands, biases = _products(x, [part])
        rows = activation_rows(residual, wide=False)
        problem = replace(problem, residual=Residual(rows.stride, scale))
        y = self._run(problem, [*operands, rows.tensor, *biases])
        return _LAST_RESORT.residual_linear(x, part, residual, scale) if y is None else y

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor:
        y = self._run(*_joint(x, parts, None, norm))
        return _LAST_RESORT.qkv_linear(x, parts, norm) if y is None else y

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor:
        y = self._run(*_joint(x, parts, activation, norm))
        return _LAST_RESORT.gated_linear(x, parts, activation, norm) if y is None else y

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        tensor, rows = strided_rows(x)
        wide = rows.width % GROUP_VALUES == 0 and all(
            Rows(tensor, 0, stride).is_aligned(WIDE_LOAD_BYTES) for stride in rows.strides
        )
        problem = NormProblem(x.dtype, tuple(x.shape), rows, wide, NormKind(*norm[1:]))
        y = self._run(problem, [tensor, dense(norm.weight, wide)])
        return _LAST_RESORT.rms_norm(x, norm) if y is None else y

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tensor, rows = strided_rows(x)
        sequences, tokens, turned = cos.shape
        problem = RotaryProblem(x.dtype, rows, turned, tokens * turned if sequences > 1 else 0)
        y = self._run(problem, [tensor, cos.contiguous(), sin.contiguous()])
        return _LAST_RESORT.rotary(x, cos, sin) if y is None else y

    def dequantize(self, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        weight, width, wide = weight_rows(packed, format)
        shape = (*packed.shape[:-1], width)
        problem = RowsProblem(format, dtype, shape, weight.count, weight.stride, wide, None)
        rows = self._run(problem, [weight.tensor])
        return _LAST_RESORT.dequantize(packed, format, dtype) if rows is None else rows

    def embedding(self, ids: Tensor, packed: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
        weight, width, wide = weight_rows(packed, format)
        shape = (*ids.shape, width)
        if weight.count == 0:
            # An empty tensor has no buffer to bind, and every id is out of range.
            return packed.new_full(shape, torch.nan, dtype=dtype)
        problem = RowsProblem(format, dtype, shape, weight.count, weight.stride, wide, ids.dtype)
        rows = self._run(problem, [ids.contiguous(), weight.tensor])
        return _LAST_RESORT.embedding(ids, packed, format, dtype) if rows is None else rows

    def grouped_linear(
        self, x: Tensor, ids: Tensor, packed: Tensor, format: Format, bias: Tensor | None
    ) -> Tensor:
        if ids.numel() == 0 or packed.shape[1] == 0:
            return x.new_empty(*ids.shape, packed.shape[1])
        weight, matrix = expert_matrix(packed, format)
        rows = activation_rows(x, matrix.wide)
        problem = GroupedProblem(
            choices=choices_of(ids, len(packed)),
            dtype=x.dtype,
            x_stride=rows.stride,
            x_entries=ids.shape[1] if x.dim() == 2 else 1,
            matrix=matrix,
            has_bias=bias is not None,
        )
        inputs = [rows.tensor, ids.contiguous(), weight]
        y = self._run(problem, inputs if bias is None else [*inputs, bias.contiguous()])
        return _LAST_RESORT.grouped_linear(x, ids, packed, format, bias) if y is None else y

    def moe(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if ids.numel() == 0:
            return x.new_zeros(x.shape)
        gate_up, first = expert_matrix(experts.gate_up, experts.gate_up_format, experts.activation)
        down, second = expert_matrix(experts.down, experts.down_format)
        rows = activation_rows(x, first.wide)
        problem = MoeProblem(
            choices_of(ids, len(down)), x.dtype, rows.stride, weights.dtype, first, second
        )
        y = self._run(problem, [rows.tensor, ids.contiguous(), weights.contiguous(), gate_up, down])
        return _LAST_RESORT.moe(x, ids, weights, experts) if y is None else y

    def entry_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def grouped_wave(
        self, out: Tensor, x: Tensor, ids: Tensor, slots: Tensor, part: Projection
    ) -> Tensor:
        if out.numel() == 0:
            return x.new_empty(0)
        done = self._run(*grouped_wave_call(out, x, ids, slots, part))
        return _LAST_RESORT.grouped_wave(out, x, ids, slots, part) if done is None else done

    def moe_wave(
        self,
        results: Tensor,
        x: Tensor,
        ids: Tensor,
        slots: Tensor,
        experts: Experts,
        all_tokens: int,
    ) -> Tensor:
        if ids.numel() == 0:
            return x.new_empty(0)
        arguments = (results, x, ids, slots, experts, all_tokens)
        done = self._run(*moe_wave_call(*arguments))
        return _LAST_RESORT.moe_wave(*arguments) if done is None else done

    def moe_combine(
        self, results: Tensor, ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype
    ) -> Tensor:
        if results.numel() == 0:
            return results.new_zeros(len(ids), results.shape[2])
        y = self._run(*combine_call(results, ids, weights, experts, dtype))
        return _LAST_RESORT.moe_combine(results, ids, weights, experts, dtype) if y is None else y

    def kv_append(
        self, cache: PackedCache, keys: Tensor, values: Tensor, keep: Tensor | None
    ) -> Tensor:
        if keys.numel() == 0:
            return cache.length + keys.shape[2]
        (keys, key_rows), (values, value_rows) = strided_rows(keys), strided_rows(values)
        problem = AppendProblem(_layout(cache), keys.dtype, key_rows, value_rows, keep is not None)
        length = self._run(problem, [*cache, keys, values, *_present(keep)])
        return _LAST_RESORT.kv_append(cache, keys, values, keep) if length is None else length

    def kv_attention(
        self, cache: PackedCache, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> Tensor:
        queries, rows = strided_rows(queries)
        problem = AttentionProblem(_layout(cache), queries.dtype, rows, sinks is not None, *scoring)
        codes = [dense(codes, wide=True) for codes in cache[:2]]
        y = self._run(problem, [*codes, *cache[2:], queries, *_present(sinks)])
        return _LAST_RESORT.kv_attention(cache, queries, sinks, scoring) if y is None else y

    def kv_read(self, rows: Tensor, centroids: Tensor | None) -> Tensor:
        size = rows.shape[1] * (1 if centroids is None else 2)
        problem = ReadProblem(len(rows), size, centroids is not None)
        sums = self._run(problem, [dense(rows, wide=True), *_present(centroids)])
        return _LAST_RESORT.kv_read(rows, centroids) if sums is None else sums

    def _run(self, problem: Problem, inputs: list[Tensor]) -> Tensor | None:
        if self.vetted_plan is None or self.geometry is not None:
            plan = plan_for(problem, self.profile, self.geometry)
        elif (vetted := self.vetted_plan(problem)) is not None:
            plan = vetted
        else:
            return None
        made = [inputs[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
        if plan.launches:
            self.runtime.launch(plan, inputs + made)
        return made[0]
