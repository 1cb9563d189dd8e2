"""Tiny cases with known answers, for the self-test and for `torch-metalq doctor`.

The answers come from the reference decoder on the CPU, in float64. Each case crosses its kernel's
tile edges, and leaves the caller's random numbers alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_map_only

from .._formats import Format
from .._formats.samples import random_packed
from .._plan import (
    GROUP_VALUES,
    Geometry,
    GroupedProblem,
    Kernel,
    LinearProblem,
    MatVec,
    Plan,
    Problem,
    RowsProblem,
    Tiled,
)
from .interface import Backend, Experts
from .reference import ReferenceBackend, apply_gate
from .shader import Runtime, ShaderBackend

_CPU = torch.device("cpu")
_EXPERTS = 3
# The numeric contract.
_MAT_VEC_BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_TILED_BOUNDS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_CPU_BOUND = 1e-2


@dataclass(frozen=True)
class Probe:
    # The name of a backend's method.
    op: str
    arguments: tuple[object, ...]
    expected: torch.Tensor
    bound: float
    cpu_bound: float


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


class _Data:
    def __init__(self) -> None:
        self._generator = torch.Generator(_CPU).manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device=_CPU)

    def weight(self, format: Format, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Packed rows, and their exact values."""
        packed = random_packed(format, shape, _CPU, self._generator)
        return packed, ReferenceBackend().dequantize(packed, format, torch.float32).double()


def _width(groups: int, format: Format, wide: bool) -> int:
    step = max(format.block_size, GROUP_VALUES)
    return math.ceil(groups * GROUP_VALUES / step) * step - (0 if wide else 3)


def _groups_for(geometry: Geometry) -> int:
    # Every simdgroup that shares K has work, and the first has a ragged second round.
    return 32 * geometry.sharers + 5 if isinstance(geometry, MatVec) else 13


def _bound(geometry: Geometry, dtype: torch.dtype) -> float:
    return (_TILED_BOUNDS if isinstance(geometry, Tiled) else _MAT_VEC_BOUNDS)[dtype]


def linear_probe(format: Format, dtype: torch.dtype, geometry: Geometry, wide: bool) -> Probe:
    data = _Data()
    rows = max(61, geometry.rows + 3)
    width = _width(_groups_for(geometry), format, wide)
    packed, values = data.weight(format, rows, width)
    x, bias = data.normal(geometry.tokens + 1, width).to(dtype), data.normal(rows).to(dtype)
    expected = x.double() @ values.T + bias.double()
    arguments = (x, packed, format, bias)
    return Probe("linear", arguments, expected, _bound(geometry, dtype), _CPU_BOUND)


def rows_probe(
    format: Format, dtype: torch.dtype, id_dtype: torch.dtype | None, wide: bool
) -> Probe:
    packed, values = _Data().weight(format, 7, _width(35, format, wide))
    values = values.to(dtype).double()
    if id_dtype is None:
        return Probe("dequantize", (packed, format, dtype), values, 0.0, 0.0)
    ids = torch.tensor([6, 0, 3, 3, 1], dtype=id_dtype, device=_CPU)
    return Probe("embedding", (ids, packed, format, dtype), values[ids], 0.0, 0.0)


def _routed(geometry: Geometry, dtype: torch.dtype) -> torch.Tensor:
    """Ids for which expert 0 needs two tiles, expert 1 is idle, and some entries are dropped."""
    tokens = geometry.tokens + 3
    second = torch.tensor([2, _EXPERTS, 2, -1], dtype=dtype, device=_CPU).repeat(tokens)[:tokens]
    return torch.stack([torch.zeros_like(second), second], dim=1)


def _through_experts(x: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """[T, k or 1, K] -> [T, k, rows], with zeros for dropped entries."""
    return sum(
        (x @ matrix.T * (ids == expert)[..., None] for expert, matrix in enumerate(values)),
        start=x.new_zeros(()),
    )


def grouped_probe(
    format: Format, dtype: torch.dtype, id_dtype: torch.dtype, geometry: Geometry, wide: bool
) -> Probe:
    data, ids = _Data(), _routed(geometry, id_dtype)
    rows, width = geometry.rows + 19, _width(_groups_for(geometry), format, wide)
    packed, values = data.weight(format, _EXPERTS, rows, width)
    x, bias = data.normal(len(ids), width).to(dtype), data.normal(_EXPERTS, rows).to(dtype)
    expected = _through_experts(x.double()[:, None], ids, values)
    expected += _through_experts(expected.new_ones(1), ids, bias.double()[..., None])
    arguments = (x, ids, packed, format, bias)
    return Probe("grouped_linear", arguments, expected, _bound(geometry, dtype), _CPU_BOUND)


def moe_probe(
    formats: tuple[Format, Format],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    activation: str,
    geometry: Geometry,
    wide: tuple[bool, bool] = (True, True),
) -> Probe:
    """`formats` and `wide` are gate_up's and down's; `dtypes` are of x, ids and weights."""
    dtype, id_dtype, weight_dtype = dtypes
    data, ids = _Data(), _routed(geometry, id_dtype)
    hidden, inner = (
        _width(_groups_for(geometry), formats[0], wide[0]),
        _width(3, formats[1], wide[1]),
    )
    gate_up, gate_up_values = data.weight(formats[0], _EXPERTS, 2 * inner, hidden)
    down, down_values = data.weight(formats[1], _EXPERTS, hidden, inner)
    x, weights = data.normal(len(ids), hidden).to(dtype), data.normal(*ids.shape).to(weight_dtype)
    gated = apply_gate(_through_experts(x.double()[:, None], ids, gate_up_values), activation)
    expected = (_through_experts(gated, ids, down_values) * weights.double()[..., None]).sum(1)
    experts = Experts(gate_up, formats[0], down, formats[1], activation)
    bounds = (2 * _bound(geometry, dtype), 2 * _CPU_BOUND)
    return Probe("moe", (x, ids, weights, experts), expected, *bounds)


def probe_for(problem: Problem, geometry: Geometry | None) -> Probe:
    """A case that, under `geometry`, runs the same kernels as `problem`."""
    if isinstance(problem, RowsProblem):
        return rows_probe(problem.format, problem.dtype, problem.id_dtype, problem.wide)
    assert geometry is not None
    if isinstance(problem, LinearProblem):
        return linear_probe(problem.format, problem.dtype, geometry, problem.wide)
    if isinstance(problem, GroupedProblem):
        matrix, id_dtype = problem.matrix, problem.choices.dtype
        return grouped_probe(matrix.format, problem.dtype, id_dtype, geometry, matrix.wide)
    first, second = problem.gate_up, problem.down
    assert first.activation is not None
    dtypes = (problem.dtype, problem.choices.dtype, problem.weight_dtype)
    formats, wide = (first.format, second.format), (first.wide, second.wide)
    return moe_probe(formats, dtypes, first.activation, geometry, wide)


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
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), probe.arguments)
    result = getattr(backend, probe.op)(*arguments).cpu().double()
    error = ((result - probe.expected).norm() / probe.expected.norm()).item()
    bound = probe.cpu_bound if backend.name == "cpu" else probe.bound
    return Outcome(error, bound, watched.kernels if watched else ())
