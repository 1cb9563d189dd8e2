"""Probes of the packed key-value cache."""

import torch

from ..._formats.kv_tables import gaussian_centroids, hadamard_rotation
from ..._plan import READ_BLOCK, CacheLayout
from .. import reference_cache
from ..interface import PackedCache, Scoring
from .cases import CPU, CPU_BOUND, MAT_VEC_BOUNDS, Data, Probe

_CAPACITY = 300
_WINDOW = 280


def _table(data: Data, size: int) -> torch.Tensor:
    return gaussian_centroids()[:, None] * (1 + data.normal(size).tanh() / 4)


def _empty_cache(data: Data, layout: CacheLayout, length: int) -> PackedCache:
    size, slots = layout.size, (1, 2, _CAPACITY)
    return PackedCache(
        torch.zeros(*slots, size * layout.key_bits // 8, dtype=torch.uint8, device=CPU),
        torch.zeros(*slots, size * layout.value_bits // 8, dtype=torch.uint8, device=CPU),
        torch.zeros(*slots, 2, dtype=torch.float32, device=CPU),
        torch.tensor([length], device=CPU),
        hadamard_rotation(size),
        _table(data, size) if layout.per_coordinate else gaussian_centroids(),
        data.normal(1, 2, size),
        1 + data.normal(1, 2, size).tanh() / 2,
    )


def _stored(cache: PackedCache, length: torch.Tensor) -> torch.Tensor:
    """What an append leaves behind: each vector's scaled levels, and the new length."""
    size = cache.rotation.shape[-1]
    # Padding's codes are of no account.
    scales, is_padding = cache.scales.clamp_min(0), cache.scales[..., 0] < 0
    vectors = [
        reference_cache.levels_of(codes, cache.centroids, size) * scales[..., i, None]
        for i, codes in enumerate(cache[:2])
    ]
    return torch.cat(
        [
            *(part.flatten() for part in (*vectors, is_padding.float())),
            length - cache.length.float(),
        ]
    )


def append_probe(layout: CacheLayout, dtype: torch.dtype) -> Probe:
    data = Data()
    cache = _empty_cache(data, layout, _CAPACITY - 2)
    keys, values = data.normal(2, 1, 2, 5, layout.size).to(dtype)
    arguments = (cache, keys, values, torch.arange(5, device=CPU)[None] != 1)
    twin = PackedCache(*(field.clone() for field in cache))
    expected = _stored(twin, reference_cache.append(twin, *arguments[1:])).double()
    # A coordinate that lies between two levels may go to either.
    return Probe(
        "kv_append", arguments, expected, 2e-2, 2e-2, lambda length, a: _stored(a[0], length)
    )


def attention_probe(layout: CacheLayout, dtype: torch.dtype, group: int) -> Probe:
    data = Data()
    cache = _empty_cache(data, layout, 100)
    keys, values = data.normal(2, 1, 2, _CAPACITY, layout.size)
    keep = torch.arange(_CAPACITY, device=CPU)[None] % 7 != 0
    cache = cache._replace(length=reference_cache.append(cache, keys, values, keep))
    heads = 2 * min(group, 5)
    queries, sinks = data.normal(1, heads, 2, layout.size).to(dtype), data.normal(heads).to(dtype)
    scoring = Scoring(layout.size**-0.5, _WINDOW, softcap=5.0)
    expected = reference_cache.attention(cache, queries.float(), sinks.float(), scoring).double()
    arguments = (cache, queries, sinks, scoring)
    return Probe("kv_attention", arguments, expected, MAT_VEC_BOUNDS[dtype], CPU_BOUND)


def read_probe(size: int, has_table: bool) -> Probe:
    data = Data()
    rows = data.normal(READ_BLOCK + 3, size).half()
    arguments: tuple[torch.Tensor, torch.Tensor | None] = (rows, None)
    if has_table:
        arguments = ((64 * rows[:, ::2]).int().remainder(256).byte(), _table(data, size))
    bound = MAT_VEC_BOUNDS[torch.float32]
    return Probe("kv_read", arguments, reference_cache.read(*arguments).double(), bound, bound)
