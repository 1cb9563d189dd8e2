"""The packed key-value cache's operators. They are private, as is the layout that they share.

Each takes the fields of a `PackedCache` first.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._backends import PackedCache, Scoring, backend_for
from .._formats.kv_tables import LEVELS, check_head_size
from .._plan import READ_BLOCK
from .checks import check_float_dtype
from .registry import define

_FIELDS = len(PackedCache._fields)
_TABLES = "Tensor length, Tensor rotation, Tensor centroids, Tensor key_mean, Tensor key_gain"


def _expect(
    tensor: Tensor, what: str, beside: Tensor, dtype: torch.dtype, *shapes: Sequence[int]
) -> None:
    if tensor.device != beside.device:
        raise ValueError(f"{what} is on {tensor.device}, but the cache is on {beside.device}")
    if tensor.dtype != dtype:
        raise TypeError(f"{what} must be {dtype}, got {tensor.dtype}")
    if not any(tensor.shape == tuple(shape) for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{what} must have shape {wanted}, got {list(tensor.shape)}")


def _check_cache(fields: Sequence[Tensor], vectors: Tensor, what: str) -> PackedCache:
    cache = PackedCache(*fields)
    check_float_dtype(vectors.dtype, what)
    if vectors.dim() != 4 or cache.scales.dim() != 4 or 0 in cache.scales.shape[1:]:
        raise ValueError(
            f"{what} must have shape [batch, heads, tokens, D] and the scales [batch, heads, "
            f"capacity, 2], got {list(vectors.shape)} and {list(cache.scales.shape)}"
        )
    size, slots = vectors.shape[-1], cache.scales.shape[:3]
    check_head_size(size)
    codes, floats = (torch.uint8, (*slots, size), (*slots, size // 2)), torch.float32
    layouts: list[Any] = [
        *(codes, codes, (floats, (*slots, 2)), (torch.int64, (1,))),
        *((floats, (2, size, size)), (floats, (LEVELS,), (LEVELS, size))),
        *[(floats, (*slots[:2], size))] * 2,
    ]
    for name, tensor, layout in zip(cache._fields, cache, layouts, strict=True):
        _expect(tensor, name, cache.scales, *layout)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
    return cache


def _check_append(*arguments: Any) -> tuple[PackedCache, Tensor, Tensor, Tensor | None]:
    keys, values, keep = arguments[_FIELDS:]
    cache = _check_cache(arguments[:_FIELDS], keys, "keys")
    batch, heads, capacity, _ = cache.scales.shape
    for name, vectors in (("keys", keys), ("values", values)):
        _expect(vectors, name, cache.scales, keys.dtype, (batch, heads, *keys.shape[2:]))
    if keys.shape[2] > capacity:
        raise ValueError(f"{keys.shape[2]} tokens do not fit a cache of {capacity}")
    if keep is not None:
        _expect(keep, "keep", cache.scales, torch.bool, (batch, keys.shape[2]))
    return cache, keys, values, keep


def _append(*arguments: Any) -> Tensor:
    checked = _check_append(*arguments)
    return backend_for(arguments[0].device).kv_append(*checked)


def _fake_append(*arguments: Any) -> Tensor:
    return _check_append(*arguments)[0].length.new_empty(1)


def _check_attention(*arguments: Any) -> tuple[PackedCache, Tensor, Tensor | None, Scoring]:
    queries, sinks, *settings = arguments[_FIELDS:]
    cache, scoring = _check_cache(arguments[:_FIELDS], queries, "queries"), Scoring(*settings)
    batch, key_heads, _, _ = cache.scales.shape
    _expect(queries, "queries", cache.scales, queries.dtype, (batch, *queries.shape[1:]))
    if queries.shape[1] % key_heads:
        raise ValueError(f"{queries.shape[1]} query heads cannot share {key_heads} key heads")
    if sinks is not None:
        _expect(sinks, "sinks", cache.scales, queries.dtype, queries.shape[1:2])
    if scoring.window < 0 or scoring.softcap < 0:
        raise ValueError(f"window and softcap must not be negative, got {scoring}")
    return cache, queries, sinks, scoring


def _attention(*arguments: Any) -> Tensor:
    checked = _check_attention(*arguments)
    return backend_for(arguments[0].device).kv_attention(*checked)


def _fake_attention(*arguments: Any) -> Tensor:
    queries = _check_attention(*arguments)[1]
    return queries.new_empty(queries.transpose(1, 2).shape)


def _refuse_gradient(ctx: Any, grad: Tensor) -> NoReturn:
    raise NotImplementedError("attention over a QuantKVCache has no gradient; train without it")


def _check_read(rows: Tensor, centroids: Tensor | None) -> int:
    if rows.dim() != 2:
        raise ValueError(f"rows must have two dimensions, got {list(rows.shape)}")
    size = rows.shape[1] * (1 if centroids is None else 2)
    check_head_size(size)
    _expect(rows, "rows", rows, torch.float16 if centroids is None else torch.uint8, rows.shape)
    if centroids is not None:
        _expect(centroids, "centroids", rows, torch.float32, (LEVELS, size))
    return size


def _read(rows: Tensor, centroids: Tensor | None) -> Tensor:
    _check_read(rows, centroids)
    return backend_for(rows.device).kv_read(rows, centroids)


def _fake_read(rows: Tensor, centroids: Tensor | None) -> Tensor:
    size = _check_read(rows, centroids)
    return rows.new_empty((rows.shape[0] + READ_BLOCK - 1) // READ_BLOCK, size, dtype=torch.float32)


# Encodes [batch, heads, tokens, D] from position `length` on, and returns the new length. A token
# that `keep` leaves out is padding, to which nothing attends.
kv_append = define(
    f"_kv_append(Tensor(a!) key_codes, Tensor(b!) value_codes, Tensor(c!) scales, {_TABLES}, "
    "Tensor keys, Tensor values, Tensor? keep)",
    *(_append, _fake_append),
)
# Causal attention of the last positions appended: [batch, heads, tokens, D] gives
# [batch, tokens, heads, D]. A query that sees nothing gives zeros. If a position that some query
# needs is not in the cache, the CPU raises and a GPU gives NaN.
kv_attention = define(
    f"_kv_attention(Tensor key_codes, Tensor value_codes, Tensor scales, {_TABLES}, "
    "Tensor queries, Tensor? sinks, float scale, int window, float softcap)",
    *(_attention, _fake_attention, _refuse_gradient),
)
# For `bench kv`: float32 column sums for each READ_BLOCK rows, which are of float16, or of nibbles
# with a [16, D] table.
kv_read = define("_kv_read(Tensor rows, Tensor? centroids)", _read, _fake_read)
