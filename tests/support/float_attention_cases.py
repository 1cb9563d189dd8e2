"""Calls of attention over a float cache, and their answers from torch's and transformers' code."""

from typing import NamedTuple

import torch
from torch.nn import functional

from torch_metalq._ops.float_attention import FloatAttention


class Shape(NamedTuple):
    heads: int
    key_heads: int
    size: int
    value_size: int

    def __str__(self):
        return "x".join(map(str, self))


def seen_positions(length, window):
    return torch.arange(max(0, length + 1 - window) if window else 0, length + 1)


def random_call(shape, dtype, length, capacity, batch=1, window=0, keep=None, tokens=1, **options):
    """Each slot that must not be read holds NaN. The vectors are views of a joint result."""
    heads, key_heads, size, value_size = shape
    if keep is None:
        keep = torch.ones(batch, max(capacity, length + tokens), dtype=torch.bool)
    cached = seen_positions(length, window)[:-1]
    caches = []
    for width in (size, value_size):
        cache = torch.full((batch, key_heads, capacity, width), torch.nan, dtype=dtype)
        rows = torch.randn(batch, key_heads, len(cached), width).to(dtype)
        cache[:, :, cached % capacity] = rows.masked_fill(~keep[:, None, cached, None], torch.nan)
        caches.append(cache)

    # The first value leaves the views aligned only as their dtype is.
    widths = (1, heads * size, key_heads * size, key_heads * value_size)
    parts = torch.randn(batch, tokens, sum(widths)).to(dtype).split(widths, -1)[1:]
    queries, keys, values = (
        part.unflatten(-1, (count, -1)).transpose(1, 2)
        for part, count in zip(parts, (heads, key_heads, key_heads), strict=True)
    )
    options = {"scale": 2 * size**-0.5, "window": window, "keys": keys, "values": values} | options
    return FloatAttention(queries, *caches, torch.tensor([length]), keep, **options)


def random_options(shape, dtype, batch, turned, one_plus=False, tokens=1):
    """Sinks, a soft cap, the norms and a rotation. No two of the cosines or sines are alike."""
    angles = 3 * torch.randn(batch, tokens, turned)
    tensors = {
        "sinks": 3 + torch.randn(shape.heads),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "query_norm": torch.randn(shape.size),
        "key_norm": torch.randn(shape.size),
        "value_norm": torch.randn(shape.value_size),
    }
    settings = {"softcap": 6.0, "norm_eps": 0.25, "norm_one_plus": one_plus}
    return {name: tensor.to(dtype) for name, tensor in tensors.items()} | settings


def embedded(call, x, weight):
    """Queries or keys after the norm and the rotation, in float64."""
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    x = x.double()
    if weight is not None:
        x = functional.rms_norm(
            x, weight.shape, weight.double() + call.norm_one_plus, call.norm_eps
        )
    if call.cos is not None:
        x, _ = apply_rotary_pos_emb(x, x, call.cos.double(), call.sin.double())
    return x


def exact_attention(call):
    """Over caches that hold the tokens. A sink is one more key, whose value is zero."""
    group, capacity = call.queries.shape[1] // call.key_cache.shape[1], call.key_cache.shape[2]

    def attend(i, token, queries):
        positions = seen_positions(int(call.length) + token, call.window)
        slots = positions[call.keep[i, positions]] % capacity
        keys, values = (
            cache[i][:, slots].double().repeat_interleave(group, 0)
            for cache in (call.key_cache, call.value_cache)
        )
        scores = queries[:, None] @ keys.mT * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.sinks is not None:
            scores = torch.cat([scores, call.sinks.double()[:, None, None]], -1)
            values = functional.pad(values, (0, 0, 0, 1))
        return (scores.softmax(-1) @ values)[:, 0]

    sequences = embedded(call, call.queries, call.query_norm).transpose(1, 2)
    return torch.stack(
        [
            torch.stack([attend(i, token, queries) for token, queries in enumerate(tokens)])
            for i, tokens in enumerate(sequences)
        ]
    )
