"""The private operator for attention straight from the quantized cache's codes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import (
    LANES,
    METAL_TYPES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    float_param,
    power_of_two_from,
)
from .._plan.operands import StridedRows, dense, present, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Attention, Geometry, Profile
from .cache import (
    CHUNK_VALUES,
    EXAMPLE_CAPACITY,
    FIELDS,
    TYPICAL_LAYOUT,
    CacheLayout,
    CacheOperator,
    KvAppend,
    PackedCache,
    example_cache,
    levels_of,
    whole_group,
)
from .examples import CPU, Data
from .operator import Case, Needs, Prepared, define, widened

_KEYS, _VALUES, _SCALES, _LENGTH, _ROTATION, _CENTROIDS, _MEAN, _GAIN = range(FIELDS)
_LEAST_SPLIT_POSITIONS = 64
# As in kv_params.h.
_QUERY_EXTRAS, _SPLIT_EXTRAS = 4, 2


class Scoring(NamedTuple):
    scale: float
    # How many positions a query sees, its own among them; 0 for all.
    window: int = 0
    # 0 for none.
    softcap: float = 0.0


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """The operands are the cache's fields, the queries and the sinks."""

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

    def _shared_heads(self, sizes: Attention) -> int:
        # A large table leaves less threadgroup memory for the heads' sums.
        most = 2 if self.cache.per_coordinate and self.cache.size > 128 else 4
        return min(most, sizes.heads, power_of_two_from(self.group))

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        sizes = profile.attention
        cache, rows, size = self.cache, self.queries.rows, self.cache.size
        batch, heads, tokens = self.queries.sizes
        out = Allocation((batch, tokens, heads, size), self.dtype)
        if rows == 0:
            return Plan((out,), ())
        shared = self._shared_heads(sizes)
        tiles = batch * cache.key_heads * tokens * divide_up(self.group, shared)
        seen = min(cache.capacity, self.window or cache.capacity)
        splits = max(1, min(sizes.busy_groups // tiles, seen // _LEAST_SPLIT_POSITIONS))
        params = (
            *(*self.queries.params, cache.key_heads, cache.capacity, splits),
            *(min(self.window, 2**31), float_param(self.scale), float_param(self.softcap)),
            int(self.has_sinks),
        )

        queries = FIELDS
        sinks = queries + self.has_sinks
        y, rotated, partial = range(sinks + 1, sinks + 4)
        attend = Kernel(
            "kv_attend",
            (*cache.arguments, shared, sizes.simdgroups, sizes.chunk),
            sizes.simdgroups * LANES,
        )
        rotate, merge = (
            whole_group(family, METAL_TYPES[self.dtype], size)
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


def _attend(
    cache: PackedCache, queries: Tensor, positions: range, sinks: Tensor, scoring: Scoring
) -> Tensor:
    """`queries` are `[batch, heads, group, tokens, D]`."""
    size, capacity, device = queries.shape[-1], cache.scales.shape[2], queries.device
    offsets = queries @ cache.key_mean[:, :, None, :, None]
    rotated = queries / cache.key_gain[:, :, None, None] @ cache.rotation[0]
    largest = sinks.expand_as(offsets).clamp_min(torch.finfo(torch.float32).min)
    total, out = (sinks - largest).exp(), torch.zeros_like(queries)
    own = torch.arange(positions.start, positions.stop, device=device)[:, None]
    window = scoring.window or positions.stop
    step = max(1, CHUNK_VALUES // (offsets.numel() + queries.shape[0] * queries.shape[1] * size))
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


@dataclass(eq=False)
class KvAttention(CacheOperator):
    """Causal attention of the last positions appended, to `[batch, tokens, heads, D]`.

    A query that sees nothing gives zeros. If a position that some query needs is not in the cache,
    the CPU raises and a GPU gives NaN.
    """

    name, saves, products = "_kv_attention", (), 1

    queries: Tensor
    sinks: Tensor | None
    scale: float
    window: int
    softcap: float

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, self.window, self.softcap)

    def check(self) -> Allocation:
        queries = self.queries
        self.check_cache(queries, "queries")
        (batch, key_heads, _, _), (_, heads, tokens, size) = self.scales.shape, queries.shape
        self.expect(queries, "queries", queries.dtype, (batch, heads, tokens, size))
        if heads % key_heads:
            raise ValueError(f"{heads} query heads cannot share {key_heads} key heads")
        if self.sinks is not None:
            self.expect(self.sinks, "sinks", queries.dtype, (heads,))
        if self.window < 0 or self.softcap < 0:
            raise ValueError(f"window and softcap must not be negative, got {self.scoring}")
        return Allocation((batch, tokens, heads, size), queries.dtype)

    def reference(self) -> Tensor:
        cache, queries, sinks, scoring = self.cache, self.queries, self.sinks, self.scoring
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
                f"a cache of {capacity} slots, with {length} tokens appended, does not hold all "
                f"that {tokens} queries attend to"
            )
        if sinks is None:
            sinks = out.new_full((heads,), -torch.inf)
        sinks = widened(sinks).view(key_heads, -1, 1, 1)
        step = max(1, CHUNK_VALUES // (8 * batch * heads * size))
        for start in range(0, tokens, step):
            part = widened(queries[:, :, start : start + step]).unflatten(1, (key_heads, -1))
            positions = range(first + start, first + start + part.shape[3])
            result = _attend(cache, part, positions, sinks, scoring)
            out[:, start : start + step] = result.flatten(1, 2).transpose(1, 2)
        return out

    def prepare(self) -> Prepared:
        queries, rows = strided_rows(self.queries)
        problem = AttentionProblem(
            self.layout, queries.dtype, rows, self.sinks is not None, *self.scoring
        )
        codes = [dense(codes, wide=True) for codes in self.cache[:2]]
        return problem, [*codes, *self.cache[2:], queries, *present(self.sinks)]

    def gradient(self, grad: Tensor, needs: Needs) -> NoReturn:
        raise NotImplementedError("attention over a QuantKVCache has no gradient; train without it")

    @classmethod
    def example(cls, problem: AttentionProblem, geometry: None) -> Self:
        """The ring has wrapped round, and the window hides some of it."""
        size, heads, data = problem.cache.size, 2 * min(problem.group, 5), Data()
        cache = example_cache(problem.cache, 100)
        keys, values = data.normal(2, 1, 2, EXAMPLE_CAPACITY, size)
        keep = torch.arange(EXAMPLE_CAPACITY, device=CPU)[None] % 7 != 0
        cache = cache._replace(length=KvAppend(*cache, keys, values, keep).reference())
        queries, sinks = data.normal(1, heads, 2, size), data.normal(heads)
        scoring = Scoring(size**-0.5, EXAMPLE_CAPACITY - 20, softcap=5.0)
        return cls(*cache, queries.to(problem.dtype), sinks.to(problem.dtype), *scoring)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        heads = StridedRows.adjacent(4 * TYPICAL_LAYOUT.key_heads, TYPICAL_LAYOUT.size)
        problem = AttentionProblem(TYPICAL_LAYOUT, dtype, heads, False, *Scoring(1.0))
        yield Case("cache attention", problem)


kv_attention = define(KvAttention)
