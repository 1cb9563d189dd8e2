"""Plans for the packed key-value cache. The first operands are the fields of a `PackedCache`."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from .geometry import Attention
from .launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param
from .rowwise import StridedRows

# The rows that kv_read.metal adds up at a time.
READ_BLOCK = 2048

_KEYS, _VALUES, _SCALES, _LENGTH, _ROTATION, _CENTROIDS, _MEAN, _GAIN, _FIELDS = range(9)
_CODES = {4: "NibbleCodes", 8: "ByteCodes"}
_SIMDGROUPS = 8
_LEAST_SPLIT_POSITIONS = 64
# As in kv_params.h.
_QUERY_EXTRAS, _SPLIT_EXTRAS = 4, 2


class CacheLayout(NamedTuple):
    key_heads: int
    capacity: int
    size: int
    key_bits: int
    value_bits: int
    per_coordinate: bool

    @property
    def arguments(self) -> tuple[str | int, ...]:
        return _CODES[self.key_bits], _CODES[self.value_bits], self.size, self.per_coordinate


@dataclass(frozen=True)
class AppendProblem:
    """The other operands are the keys, the values, and which tokens to keep."""

    cache: CacheLayout
    dtype: torch.dtype
    keys: StridedRows
    values: StridedRows
    has_keep: bool


@dataclass(frozen=True)
class AttentionProblem:
    """The other operands are the queries and the sinks."""

    cache: CacheLayout
    dtype: torch.dtype
    queries: StridedRows
    has_sinks: bool
    scale: float
    window: int
    softcap: float

    @property
    def group(self) -> int:
        return self.queries.sizes[1] // self.cache.key_heads


@dataclass(frozen=True)
class ReadProblem:
    """The only operands are the rows, and the table if they are nibbles."""

    rows: int
    size: int
    has_table: bool


def _whole_group(family: str, *arguments: str | int) -> Kernel:
    return Kernel(family, (*arguments, _SIMDGROUPS), _SIMDGROUPS * LANES)


@lru_cache(maxsize=4096)
def plan_append(problem: AppendProblem) -> Plan:
    """The problem must have a token."""
    keys, values, keep = range(_FIELDS, _FIELDS + 3)
    # Every buffer must be bound, so the keys stand in for a missing mask.
    keep, new_length = (keep, keep + 1) if problem.has_keep else (keys, keep)
    launch = Launch(
        _whole_group("kv_append", METAL_TYPES[problem.dtype], *problem.cache.arguments),
        2 * problem.keys.rows,
        (*range(_FIELDS), keys, values, keep, new_length),
        (
            *problem.keys.params,
            *problem.values.params,
            problem.cache.capacity,
            int(problem.has_keep),
        ),
    )
    return Plan((Allocation((1,), torch.int64),), (launch,))


def _shared_heads(problem: AttentionProblem, geometry: Attention) -> int:
    # A large table leaves less threadgroup memory for the heads' sums.
    most = 2 if problem.cache.per_coordinate and problem.cache.size > 128 else 4
    return min(most, geometry.heads, 1 << (problem.group - 1).bit_length())


@lru_cache(maxsize=4096)
def plan_attention(problem: AttentionProblem, geometry: Attention) -> Plan:
    cache, rows, size = problem.cache, problem.queries.rows, problem.cache.size
    batch, heads, tokens = problem.queries.sizes
    out = Allocation((batch, tokens, heads, size), problem.dtype)
    if rows == 0:
        return Plan((out,), ())
    shared = _shared_heads(problem, geometry)
    tiles = batch * cache.key_heads * tokens * divide_up(problem.group, shared)
    seen = min(cache.capacity, problem.window or cache.capacity)
    splits = max(1, min(geometry.busy_groups // tiles, seen // _LEAST_SPLIT_POSITIONS))
    params = (
        *(*problem.queries.params, cache.key_heads, cache.capacity, splits),
        *(min(problem.window, 2**31), float_param(problem.scale), float_param(problem.softcap)),
        int(problem.has_sinks),
    )

    queries = _FIELDS
    sinks = queries + problem.has_sinks
    y, rotated, partial = range(sinks + 1, sinks + 4)
    attend = Kernel(
        "kv_attend",
        (*cache.arguments, shared, geometry.simdgroups, geometry.chunk),
        geometry.simdgroups * LANES,
    )
    rotate, merge = (
        _whole_group(family, METAL_TYPES[problem.dtype], size)
        for family in ("kv_queries", "kv_merge")
    )
    codes = (_KEYS, _VALUES, _SCALES, _LENGTH, _CENTROIDS)
    launches = (
        Launch(rotate, rows, (queries, _ROTATION, _MEAN, _GAIN, rotated), params),
        Launch(attend, tiles * splits, (*codes, rotated, partial), params),
        Launch(merge, rows, (partial, _LENGTH, _ROTATION, sinks, y), params),
    )
    scratch = ((rows, size + _QUERY_EXTRAS), (rows, splits, size + _SPLIT_EXTRAS))
    return Plan((out, *(Allocation(shape, torch.float32) for shape in scratch)), launches)


@lru_cache(maxsize=64)
def plan_read(problem: ReadProblem) -> Plan:
    blocks, codes = (
        divide_up(problem.rows, READ_BLOCK),
        _CODES[4] if problem.has_table else "Halves",
    )
    kernel = Kernel("kv_read", (codes, problem.size, _SIMDGROUPS, READ_BLOCK), _SIMDGROUPS * LANES)
    operands = (0, 1, 2) if problem.has_table else (0, 0, 1)
    launches = (Launch(kernel, blocks, operands, (problem.rows,)),) if blocks else ()
    return Plan((Allocation((blocks, problem.size), torch.float32),), launches)
