"""Probes of experts in an arena's slots."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._formats import Format
from ..._plan import Geometry
from ..interface import Experts, Projection
from ..reference import apply_gate
from .cases import CPU, CPU_BOUND, MAT_VEC_BOUNDS, Data, Probe, bound_of, groups_for, width_of
from .experts import EXPERTS, routed, through_experts

# Expert 1 is chosen but has no slot, and slot 1 is spare.
_TABLE = (2, -1, 0)


def _wave(geometry: Geometry, id_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    ids = routed(geometry, id_dtype)
    ids[2, 1] = 1
    return ids, torch.tensor(_TABLE, dtype=torch.int32, device=CPU)


def _written(_: torch.Tensor, arguments: Sequence[Any]) -> torch.Tensor:
    results: torch.Tensor = arguments[0]
    return results.double()


def _over(before: torch.Tensor, ids: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The rows of entries that are dropped, or of another wave, must stay as they were."""
    return exact.where(((ids == 0) | (ids == 2))[..., None], before.double())


def grouped_wave_probe(
    format: Format, dtype: torch.dtype, id_dtype: torch.dtype, geometry: Geometry, wide: bool
) -> Probe:
    data, (ids, slots) = Data(), _wave(geometry, id_dtype)
    rows, width = geometry.rows + 19, width_of(groups_for(geometry), format, wide)
    packed, values = data.weight(format, EXPERTS, rows, width)
    x, bias = data.normal(len(ids), width).to(dtype), data.normal(EXPERTS, rows).to(dtype)
    exact = through_experts(x.double()[:, None], ids, values[list(_TABLE)])
    exact += through_experts(exact.new_ones(1), ids, bias.double()[..., None])
    out = (data.normal(*exact.shape) * exact.std()).to(dtype)
    arguments = (out, x, ids, slots, Projection(packed, format, bias))
    bounds = (bound_of(geometry, dtype), CPU_BOUND)
    return Probe("grouped_wave", arguments, _over(out, ids, exact), *bounds, _written)


def moe_wave_probe(
    formats: Sequence[Format],
    dtype: torch.dtype,
    id_dtype: torch.dtype,
    activation: str,
    geometry: Geometry,
    wide: Sequence[bool],
) -> Probe:
    """For shaders, which keep results in x's dtype. `formats` and `wide` are of both matrices."""
    data, (ids, slots) = Data(), _wave(geometry, id_dtype)
    hidden = width_of(groups_for(geometry), formats[0], wide[0])
    inner = width_of(3, formats[1], wide[1])
    gate_up, gate_up_values = data.weight(formats[0], EXPERTS, 2 * inner, hidden)
    down, down_values = data.weight(formats[1], EXPERTS, hidden, inner)
    x = data.normal(len(ids), hidden).to(dtype)
    both = through_experts(x.double()[:, None], ids, gate_up_values[list(_TABLE)])
    exact = through_experts(apply_gate(both, activation), ids, down_values[list(_TABLE)])
    results = (data.normal(*exact.shape) * exact.std()).to(dtype)
    experts = Experts(gate_up, formats[0], down, formats[1], activation)
    arguments = (results, x, ids, slots, experts, len(ids))
    bounds = (2 * bound_of(geometry, dtype), 2 * CPU_BOUND)
    return Probe("moe_wave", arguments, _over(results, ids, exact), *bounds, _written)


def combine_probe(dtype: torch.dtype, id_dtype: torch.dtype, weight_dtype: torch.dtype) -> Probe:
    """For shaders too."""
    data = Data()
    ids = torch.tensor([[0, EXPERTS], [2, 1], [-1, 0]], dtype=id_dtype, device=CPU)
    results, weights = data.normal(*ids.shape, 100).to(dtype), data.normal(*ids.shape)
    weights, is_dropped = weights.to(weight_dtype), (ids < 0) | (ids >= EXPERTS)
    expected = (results.double() * weights.double().masked_fill(is_dropped, 0)[..., None]).sum(1)
    results[is_dropped] = torch.nan
    arguments = (results, ids, weights, EXPERTS, dtype)
    return Probe("moe_combine", arguments, expected, MAT_VEC_BOUNDS[dtype], CPU_BOUND)
