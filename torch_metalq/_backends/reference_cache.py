"""The packed cache's ops in plain torch."""

import torch
from torch import Tensor

from .._plan import READ_BLOCK
from .interface import PackedCache, Scoring

# Bounds the scores, and the decoded keys, that are held at once.
_CHUNK_VALUES = 1 << 23


def levels_of(codes: Tensor, centroids: Tensor, size: int) -> Tensor:
    if codes.shape[-1] == size:
        return codes.float() - 128
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()
    table = centroids.view(len(centroids), -1).expand(-1, size)
    return table[nibbles, torch.arange(size, device=codes.device)]


def _encode(rotated: Tensor, centroids: Tensor, code_bytes: int) -> tuple[Tensor, Tensor]:
    """Codes, and the scales at which their levels have each vector's own norm."""
    size, tiny = rotated.shape[-1], torch.finfo(torch.float32).tiny
    largest = rotated.abs().amax(-1, keepdim=True)
    unit = rotated / largest.clamp_min(tiny)
    norm = unit.norm(dim=-1, keepdim=True)
    if code_bytes == size:
        codes = ((127 * unit).round().nan_to_num() + 128).byte()
    else:
        standard = unit * (size**0.5 / norm.clamp_min(tiny))
        nibbles = (standard[..., None] - centroids.view(len(centroids), -1).T).abs().argmin(-1)
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
    level_norm = levels_of(codes, centroids, size).norm(dim=-1, keepdim=True)
    return codes, largest * (norm / level_norm.clamp_min(tiny))


def append(cache: PackedCache, keys: Tensor, values: Tensor, keep: Tensor | None) -> Tensor:
    batch, heads, tokens, size = keys.shape
    slots = (cache.length + torch.arange(tokens, device=keys.device)) % cache.scales.shape[2]
    step = max(1, _CHUNK_VALUES // max(1, 16 * batch * heads * size))
    for first in range(0, tokens, step):
        part = slice(first, first + step)
        centred = (keys[:, :, part] - cache.key_mean[:, :, None]) * cache.key_gain[:, :, None]
        scales = []
        for vectors, stored in (
            (centred, cache.key_codes),
            (values[:, :, part], cache.value_codes),
        ):
            rotated = vectors.float() @ cache.rotation[0]
            stored[:, :, slots[part]], scale = _encode(rotated, cache.centroids, stored.shape[-1])
            scales.append(scale)
        both = torch.cat(scales, dim=-1)
        if keep is not None:
            both = both.where(keep[:, None, part, None], both.new_tensor([-1.0, 0.0]))
        cache.scales[:, :, slots[part]] = both
    return cache.length + tokens


def _attend(
    cache: PackedCache, queries: Tensor, positions: range, sinks: Tensor, scoring: Scoring
) -> Tensor:
    """`queries` are float32 `[batch, heads, group, tokens, D]`."""
    size, capacity, device = queries.shape[-1], cache.scales.shape[2], queries.device
    offsets = queries @ cache.key_mean[:, :, None, :, None]
    rotated = queries / cache.key_gain[:, :, None, None] @ cache.rotation[0]
    largest = sinks.expand_as(offsets).clamp_min(torch.finfo(torch.float32).min)
    total, out = (sinks - largest).exp(), torch.zeros_like(queries)
    own = torch.arange(positions.start, positions.stop, device=device)[:, None]
    window = scoring.window or positions.stop
    step = max(1, _CHUNK_VALUES // (offsets.numel() + queries.shape[0] * queries.shape[1] * size))
    for first in range(max(0, positions.start + 1 - window), positions.stop, step):
        seen = torch.arange(first, min(first + step, positions.stop), device=device)
        keys, values = (
            levels_of(codes[:, :, None, seen % capacity], cache.centroids, size)
            for codes in (cache.key_codes, cache.value_codes)
        )
        key_scales, value_scales = cache.scales[:, :, None, None, seen % capacity].unbind(-1)
        scores = (rotated @ keys.mT * key_scales + offsets) * scoring.scale
        if scoring.softcap:
            scores = (scores / scoring.softcap).tanh() * scoring.softcap
        hidden = (seen > own) | (seen <= own - window) | (key_scales < 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        before, largest = largest, largest.maximum(scores.amax(-1, keepdim=True))
        weights, fade = (scores - largest).exp(), (before - largest).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        out = out * fade + (weights * value_scales).masked_fill(hidden, 0) @ values
    return out / total.masked_fill(total == 0, 1) @ cache.rotation[1]


def attention(
    cache: PackedCache, queries: Tensor, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    batch, heads, tokens, size = queries.shape
    out = queries.new_zeros(batch, tokens, heads, size)
    _, key_heads, capacity, _ = cache.scales.shape
    length = int(cache.length)
    if out.numel() == 0 or length == 0:
        return out
    first = length - tokens
    oldest = max(0, first + 1 - scoring.window) if scoring.window else 0
    if first < 0 or length - oldest > capacity:
        raise IndexError(
            f"a cache of {capacity} slots, with {length} tokens appended, does not hold all that "
            f"{tokens} queries attend to"
        )
    if sinks is None:
        sinks = out.new_full((heads,), -torch.inf)
    sinks = sinks.float().view(key_heads, -1, 1, 1)
    step = max(1, _CHUNK_VALUES // (8 * batch * heads * size))
    for start in range(0, tokens, step):
        part = queries[:, :, start : start + step].float().unflatten(1, (key_heads, -1))
        positions = range(first + start, first + start + part.shape[3])
        result = _attend(cache, part, positions, sinks, scoring)
        out[:, start : start + step] = result.flatten(1, 2).transpose(1, 2)
    return out


def read(rows: Tensor, centroids: Tensor | None) -> Tensor:
    size = rows.shape[1] * (1 if centroids is None else 2)
    sums = rows.new_empty(-(-len(rows) // READ_BLOCK), size, dtype=torch.float32)
    for total, part in zip(sums, rows.split(READ_BLOCK), strict=False):
        total.copy_(
            (part.float() if centroids is None else levels_of(part, centroids, size)).sum(0)
        )
    return sums
