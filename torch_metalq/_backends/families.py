"""A probe for each kernel family, as `torch-metalq doctor` runs them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from .._formats import Format
from .._plan import CacheLayout, Geometry, NormKind, Profile
from .probes import (
    Probe,
    append_probe,
    attention_probe,
    grouped_probe,
    grouped_wave_probe,
    joint_probe,
    linear_probe,
    moe_probe,
    moe_wave_probe,
    read_probe,
    rotary_probe,
    rows_probe,
)


class FamilyCase(NamedTuple):
    family: str
    geometry: Geometry | None
    probe: Probe


def family_cases(profile: Profile, format: Format, dtype: torch.dtype) -> Iterator[FamilyCase]:
    one_token = profile.unquantised if format.block_size == 1 else profile.one_token
    products: dict[str, Geometry] = {
        "mat-vec": one_token,
        "few-token": replace(profile.few_tokens[1], sharers=2),
        "tiled": profile.tiles[-1],
        "split-K": replace(profile.tiles[0], splits=3),
    }
    for family, geometry in products.items():
        yield FamilyCase(family, geometry, linear_probe(format, dtype, geometry, wide=True))
    norm, few = NormKind(0.5, one_plus=False), products["few-token"]
    yield FamilyCase("QKV", one_token, joint_probe([format] * 3, dtype, one_token, None, norm))
    yield FamilyCase("gated", few, joint_probe([format] * 2, dtype, few, "silu", norm))
    split = products["split-K"]
    yield FamilyCase("prompt", split, joint_probe([format] * 3, dtype, split, None, norm))
    dtypes, tile = (dtype, torch.int64, dtype), profile.expert_tiles[-1]
    products = {"MoE few": profile.expert_mat_vec, "MoE tiled": tile}
    for family, geometry in products.items():
        yield FamilyCase(family, geometry, moe_probe((format, format), dtypes, "silu", geometry))
    tile = profile.expert_tiles[0]
    yield FamilyCase("grouped", tile, grouped_probe(format, dtype, torch.int64, tile, wide=True))
    yield FamilyCase("decode", None, rows_probe(format, dtype, None, wide=True))
    yield FamilyCase("gather", None, rows_probe(format, dtype, torch.int64, wide=True))


def occasional_cases(profile: Profile, format: Format, dtype: torch.dtype) -> Iterator[FamilyCase]:
    """Kernels that only streaming or a benchmark runs, which `doctor` leaves to the self-test."""
    for geometry in (profile.expert_mat_vec, profile.expert_tiles[-1]):
        gated = moe_wave_probe([format] * 2, dtype, torch.int64, "silu", geometry, [True] * 2)
        grouped = grouped_wave_probe(format, dtype, torch.int64, geometry, wide=True)
        yield from (FamilyCase("wave", geometry, probe) for probe in (gated, grouped))
    yield FamilyCase("cache read", None, read_probe(128, True))


def weightless_cases(dtype: torch.dtype) -> Iterator[FamilyCase]:
    """The kernels that read no packed weight."""
    layout = CacheLayout(
        key_heads=2, capacity=0, size=128, key_bits=8, value_bits=4, per_coordinate=False
    )
    yield FamilyCase("rotary", None, rotary_probe(dtype))
    yield FamilyCase("cache append", None, append_probe(layout, dtype))
    yield FamilyCase("cache attention", None, attention_probe(layout, dtype, group=4))
