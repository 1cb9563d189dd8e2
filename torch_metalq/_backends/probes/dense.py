"""Probes of a dense layer's operators."""

from collections.abc import Sequence

import torch

from ..._formats import Format
from ..._plan import (
    GROUP_VALUES,
    Geometry,
    NormKind,
)
from ..interface import Norm, Projection
from ..reference import apply_gate
from .cases import CPU, CPU_BOUND, MAT_VEC_BOUNDS, Data, Probe, bound_of, groups_for, width_of


def _projection(
    data: Data, format: Format, rows: int, x: torch.Tensor, seen: torch.Tensor
) -> tuple[Projection, torch.Tensor]:
    """A matrix with a bias, and its exact product with `seen`."""
    packed, values = data.weight(format, rows, x.shape[-1])
    bias = data.normal(rows).to(x.dtype)
    return Projection(packed, format, bias), seen @ values.T + bias.double()


def _rows_for(geometry: Geometry) -> int:
    return max(61, geometry.rows + 3)


def linear_probe(
    format: Format, dtype: torch.dtype, geometry: Geometry, wide: bool, with_residual: bool = False
) -> Probe:
    data = Data()
    x = data.normal(geometry.tokens + 1, width_of(groups_for(geometry), format, wide)).to(dtype)
    part, expected = _projection(data, format, _rows_for(geometry), x, x.double())
    bounds = (bound_of(geometry, dtype), CPU_BOUND)
    if not with_residual:
        return Probe("linear", (x, *part), expected, *bounds)
    residual = data.normal(*expected.shape).to(dtype)
    return Probe("residual_linear", (x, part, residual, 0.75), residual + 0.75 * expected, *bounds)


def _norm(data: Data, x: torch.Tensor, kind: NormKind) -> tuple[Norm, torch.Tensor]:
    norm = Norm(data.normal(x.shape[-1]).to(x.dtype), 0.5, kind.one_plus)
    gain = norm.weight.double() + norm.one_plus
    return norm, torch.rms_norm(x.double(), gain.shape, gain, norm.eps)


def joint_probe(
    formats: Sequence[Format],
    dtype: torch.dtype,
    geometry: Geometry,
    activation: str | None,
    kind: NormKind | None,
    wide: bool = True,
    empty: Sequence[int] = (),
) -> Probe:
    """The matrices numbered in `empty` have no rows."""
    data = Data()
    width = max(width_of(groups_for(geometry), format, wide) for format in formats)
    x = (2 * data.normal(geometry.tokens + 1, width)).to(dtype)
    norm, seen = _norm(data, x, kind) if kind else (None, x.double())
    sizes = [_rows_for(geometry)] * 2 if activation else [_rows_for(geometry), 5, 19]
    parts, products = zip(
        *(
            _projection(data, format, 0 if i in empty else sizes[i], x, seen)
            for i, format in enumerate(formats)
        ),
        strict=True,
    )
    expected, bound = torch.cat(products, dim=-1), bound_of(geometry, dtype)
    if activation is None:
        return Probe("qkv_linear", (x, parts, norm), expected, bound, CPU_BOUND)
    gated = apply_gate(expected, activation)
    return Probe("gated_linear", (x, parts, activation, norm), gated, 2 * bound, 2 * CPU_BOUND)


def norm_probe(dtype: torch.dtype, kind: NormKind, width: int, wide: bool) -> Probe:
    data = Data()
    width = width if wide or width % GROUP_VALUES else width - 1
    x = (2 * data.normal(2, 3, 3, width)).to(dtype)
    norm, expected = _norm(data, x, kind)
    return Probe("rms_norm", (x, norm), expected, MAT_VEC_BOUNDS[dtype], MAT_VEC_BOUNDS[dtype])


def rotary_probe(dtype: torch.dtype) -> Probe:
    data = Data()
    x, cos, sin = (data.normal(*size).to(dtype) for size in [(2, 3, 5, 80), *[(2, 5, 72)] * 2])
    first, second, rest = x.double().split(36, dim=-1)
    turned = torch.cat([first, second], -1) * cos[:, None]
    turned += torch.cat([-second, first], -1) * sin[:, None]
    expected = torch.cat([turned, rest], -1)
    return Probe("rotary", (x, cos, sin), expected, MAT_VEC_BOUNDS[dtype], MAT_VEC_BOUNDS[dtype])


def rows_probe(
    format: Format, dtype: torch.dtype, id_dtype: torch.dtype | None, wide: bool
) -> Probe:
    packed, values = Data().weight(format, 7, width_of(35, format, wide))
    values = values.to(dtype).double()
    if id_dtype is None:
        return Probe("dequantize", (packed, format, dtype), values, 0.0, 0.0)
    ids = torch.tensor([6, 0, 3, 3, 1], dtype=id_dtype, device=CPU)
    return Probe("embedding", (ids, packed, format, dtype), values[ids], 0.0, 0.0)
