"""Packed caches for tests, and float64 attention over what they decode to."""

import torch
import torch.nn.functional as F

from torch_metalq._formats.kv_tables import gaussian_centroids, hadamard_rotation
from torch_metalq._ops.cache import PackedCache


def empty_cache(batch, heads, capacity, size, bits=(8, 4), per_coordinate=False, plain=False):
    """Unwritten slots hold nonsense. A plain cache has no mean and no gain."""
    centroids = gaussian_centroids()
    if per_coordinate:
        # Unsorted, and different in every column.
        centroids = centroids[torch.rand(16, size).argsort(0)] * (0.8 + 0.4 * torch.rand(size))
    slots, keys = (batch, heads, capacity), (batch, heads, size)
    return PackedCache(
        *(torch.randint(256, (*slots, size * b // 8), dtype=torch.uint8) for b in bits),
        scales=torch.full((*slots, 2), torch.nan),
        length=torch.zeros(1, dtype=torch.int64),
        rotation=hadamard_rotation(size),
        centroids=centroids,
        key_mean=torch.zeros(keys) if plain else torch.randn(keys) / 2,
        key_gain=torch.ones(keys) if plain else 0.5 + torch.rand(keys),
    )


def _levels(codes, cache):
    size = cache.rotation.shape[-1]
    if codes.shape[-1] == size:
        return codes.double() - 128
    nibbles = codes.long().repeat_interleave(2, dim=-1) >> 4 * (torch.arange(size) % 2) & 15
    table = cache.centroids.double().reshape(16, -1).expand(16, size)
    return table.gather(0, nibbles.flatten(0, -2)).view(nibbles.shape)


def decoded(cache):
    """Keys, values and whether each is padding, by position. Lost positions hold later ones."""
    cache = PackedCache(*(field.cpu() for field in cache))
    slots = torch.arange(int(cache.length)) % cache.scales.shape[2]
    scales = cache.scales[:, :, slots].double()
    is_padding = scales[..., 0] < 0
    keys, values = (
        _levels(codes[:, :, slots], cache) * scales[..., i, None] @ cache.rotation[1].double()
        for i, codes in enumerate(cache[:2])
    )
    return keys / cache.key_gain[:, :, None] + cache.key_mean[:, :, None], values, is_padding


def exact_attention(queries, keys, values, is_padding, sinks, scoring):
    """[batch, tokens, heads, D], for the last positions."""
    group, tokens, length = queries.shape[1] // keys.shape[1], queries.shape[2], keys.shape[2]
    keys, values, is_padding = (t.repeat_interleave(group, 1) for t in (keys, values, is_padding))
    scores = queries.double() @ keys.double().mT * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    age = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
    hidden = (age < 0) | (age >= (scoring.window or length)) | is_padding[:, :, None]
    scores = F.pad(scores.masked_fill(hidden, -torch.inf), (0, 1), value=-torch.inf)
    if sinks is not None:
        scores[..., -1] = sinks.double()[:, None]
    return (scores.softmax(-1)[..., :-1].nan_to_num() @ values.double()).transpose(1, 2)
