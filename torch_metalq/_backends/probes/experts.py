"""Probes of routed experts."""

import torch

from ..._formats import Format
from ..._plan import Geometry
from ..interface import Experts
from ..reference import apply_gate
from .cases import CPU, CPU_BOUND, Data, Probe, bound_of, groups_for, width_of

EXPERTS = 3


def routed(geometry: Geometry, dtype: torch.dtype) -> torch.Tensor:
    """Ids for which expert 0 needs two tiles, expert 1 is idle, and some entries are dropped."""
    tokens = geometry.tokens + 3
    second = torch.tensor([2, EXPERTS, 2, -1], dtype=dtype, device=CPU).repeat(tokens)[:tokens]
    return torch.stack([torch.zeros_like(second), second], dim=1)


def through_experts(x: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """[T, k or 1, K] -> [T, k, rows], with zeros for dropped entries."""
    return sum(
        (x @ matrix.T * (ids == expert)[..., None] for expert, matrix in enumerate(values)),
        start=x.new_zeros(()),
    )


def grouped_probe(
    format: Format, dtype: torch.dtype, id_dtype: torch.dtype, geometry: Geometry, wide: bool
) -> Probe:
    data, ids = Data(), routed(geometry, id_dtype)
    rows, width = geometry.rows + 19, width_of(groups_for(geometry), format, wide)
    packed, values = data.weight(format, EXPERTS, rows, width)
    x, bias = data.normal(len(ids), width).to(dtype), data.normal(EXPERTS, rows).to(dtype)
    expected = through_experts(x.double()[:, None], ids, values)
    expected += through_experts(expected.new_ones(1), ids, bias.double()[..., None])
    arguments = (x, ids, packed, format, bias)
    return Probe("grouped_linear", arguments, expected, bound_of(geometry, dtype), CPU_BOUND)


def moe_probe(
    formats: tuple[Format, Format],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    activation: str,
    geometry: Geometry,
    wide: tuple[bool, bool] = (True, True),
) -> Probe:
    """`formats` and `wide` are gate_up's and down's; `dtypes` are of x, ids and weights."""
    dtype, id_dtype, weight_dtype = dtypes
    data, ids = Data(), routed(geometry, id_dtype)
    hidden, inner = (
        width_of(groups_for(geometry), formats[0], wide[0]),
        width_of(3, formats[1], wide[1]),
    )
    gate_up, gate_up_values = data.weight(formats[0], EXPERTS, 2 * inner, hidden)
    down, down_values = data.weight(formats[1], EXPERTS, hidden, inner)
    x, weights = data.normal(len(ids), hidden).to(dtype), data.normal(*ids.shape).to(weight_dtype)
    gated = apply_gate(through_experts(x.double()[:, None], ids, gate_up_values), activation)
    expected = (through_experts(gated, ids, down_values) * weights.double()[..., None]).sum(1)
    experts = Experts(gate_up, formats[0], down, formats[1], activation)
    bounds = (2 * bound_of(geometry, dtype), 2 * CPU_BOUND)
    return Probe("moe", (x, ids, weights, experts), expected, *bounds)
