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
    RUN_VALUES,
    Allocation,
    Kernel,
    Launch,
    Plan,
    divide_up,
    float_param,
    power_of_two_from,
)
from .._plan.operands import StridedRows, dense, present, strided_rows
from .._plan.problem import SplitProblem
from .._plan.profiles import APPLE, Attention, Geometry, Profile
from .cache import (
    CHUNK_VALUES,
    EXAMPLE_CAPACITY,
    FIELDS,
    GROUP_VECTORS,
    TYPICAL_LAYOUT,
    CacheLayout,
    CacheOperator,
    KvAppend,
    PackedCache,
    example_cache,
    levels_of,
    rotating,
)
from .examples import CPU, Data
from .operator import Case, Needs, Prepared, define, widened

_KEYS, _VALUES, _SCALES, _LENGTH, _ROTATION, _CENTROIDS, _MEAN, _GAIN = range(FIELDS)
# As in kv_attend.metal.
_LEAST_SPLIT_POSITIONS = 64
# As in kv_params.h and softmax.h.
_QUERY_EXTRAS = SPLIT_EXTRAS = RUN_VALUES
# Smaller heads leave some of this many lanes idle.
_LEAST_TEAM = 8
# The sums that a threadgroup's memory has room for.
MOST_SUMS = 4096
# More positions in a round would crowd the instruction cache.
_MOST_DEPTH = 8
_MERGE_SIMDGROUPS = 8
# As in kv_tile.h: a tile's threads and queries, and the columns of a panel of the result.
_TILE_THREADS, _TILE_QUERIES, _PANEL = 256, 64, 64


def team_for(size: int) -> tuple[int, int]:
    """The lanes that share a vector, and the runs of it that each takes."""
    lanes = power_of_two_from(size // RUN_VALUES)
    return min(LANES, max(_LEAST_TEAM, lanes)), divide_up(lanes, LANES)


class Scoring(NamedTuple):
    scale: float
    # How many positions a query sees, its own among them; 0 for all.
    window: int = 0
    # 0 for none.
    softcap: float = 0.0


@dataclass(frozen=True)
class AttentionProblem(SplitProblem):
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

    def is_tiled(self, sizes: Attention) -> bool:
        is_exact_enough = sizes.has_exact_tiles or self.dtype != torch.float32
        return is_exact_enough and self.queries.sizes[2] >= sizes.tiled_tokens

    def _team_kernel(self, sizes: Attention) -> tuple[Kernel, int]:
        """With how many threadgroups take each split of a key head."""
        cache = self.cache
        team, runs = team_for(cache.size)
        # A lane's registers hold fewer heads of two runs, and a large table leaves room for fewer.
        crowding = 2 if runs > 1 or (cache.per_coordinate and team == LANES) else 1
        heads = min(max(1, sizes.heads // crowding), power_of_two_from(self.group))
        # The addresses in a table for each coordinate take as many registers as the nibbles save.
        words = runs * (4 if cache.per_coordinate else (cache.key_bits + cache.value_bits) // 4)
        positions = max(1, sizes.words * (1 if heads * runs >= 4 else 2) // words)
        depth = min(1 << (positions.bit_length() - 1), team // heads, _MOST_DEPTH)
        simdgroups = min(sizes.simdgroups, MOST_SUMS // (crowding * heads * team * RUN_VALUES))
        arguments = (METAL_TYPES[self.dtype], *cache.arguments, team, heads, depth, simdgroups)
        tiles = self.queries.sizes[2] * divide_up(self.group, heads)
        return Kernel("kv_attend", arguments, simdgroups * LANES), tiles

    def _tile_kernel(self, sizes: Attention) -> tuple[Kernel, int]:
        """With how many threadgroups take each split of a key head."""
        size = self.cache.size
        panels = min(sizes.panels, divide_up(size, _PANEL))
        row_tiles = divide_up(self.group * self.queries.sizes[2], _TILE_QUERIES)
        kernel = Kernel("kv_attend_tile", (*self.cache.arguments, panels), _TILE_THREADS)
        return kernel, row_tiles * divide_up(size, panels * _PANEL)

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        sizes, metal_type = profile.attention, METAL_TYPES[self.dtype]
        cache, rows, size = self.cache, self.queries.rows, self.cache.size
        batch, heads, tokens = self.queries.sizes
        out = Allocation((batch, tokens, heads, size), self.dtype)
        if rows == 0:
            return Plan((out,), ())
        is_tiled = self.is_tiled(sizes)
        attend, tiles = self._tile_kernel(sizes) if is_tiled else self._team_kernel(sizes)
        busy_tiles, tiles = (tiles * n * cache.key_heads for n in (self.sharing(batch), batch))
        busy_groups = sizes.busy_tiles if is_tiled else sizes.busy_groups
        seen = min(cache.capacity, self.window or cache.capacity)
        splits = max(1, min(busy_groups // busy_tiles, divide_up(seen, _LEAST_SPLIT_POSITIONS)))
        params = (
            *(*self.queries.params, cache.key_heads, cache.capacity, splits),
            *(min(self.window, 2**31), float_param(self.scale), float_param(self.softcap)),
            *(int(self.has_sinks), int(self.is_apart)),
        )

        queries = FIELDS
        sinks = queries + self.has_sinks
        y, partial, rotated = range(sinks + 1, sinks + 4)
        made = [out, Allocation((rows, splits, size + SPLIT_EXTRAS), torch.float32)]
        # A prompt has many queries to merge, and few splits for each.
        mergers = 1 if is_tiled else _MERGE_SIMDGROUPS
        merge = Launch(
            Kernel("kv_merge", (metal_type, size, mergers), mergers * LANES),
            rows,
            (partial, _LENGTH, _ROTATION, sinks, y),
            params,
        )
        if not is_tiled:
            operands = (*range(FIELDS), queries, partial)
            return Plan(tuple(made), (Launch(attend, tiles * splits, operands, params), merge))
        made.append(Allocation((rows, size + _QUERY_EXTRAS), torch.float32))
        rotate = Launch(
            rotating("kv_queries", metal_type, size),
            divide_up(rows, GROUP_VECTORS),
            (queries, _ROTATION, _MEAN, _GAIN, rotated),
            params,
        )
        operands = (_KEYS, _VALUES, _SCALES, _LENGTH, _CENTROIDS, rotated, partial)
        return Plan(tuple(made), (rotate, Launch(attend, tiles * splits, operands, params), merge))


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
        tokens = APPLE.attention.tiled_tokens + 1 if problem.is_tiled(APPLE.attention) else 2
        queries, sinks = data.normal(1, heads, tokens, size), data.normal(heads)
        scoring = Scoring(size**-0.5, EXAMPLE_CAPACITY - 20, softcap=5.0)
        return cls(*cache, queries.to(problem.dtype), sinks.to(problem.dtype), *scoring)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        heads, size = 4 * TYPICAL_LAYOUT.key_heads, TYPICAL_LAYOUT.size
        for label, tokens in (("cache attention", 1), ("cache attention, a prompt", 512)):
            _, queries = strided_rows(torch.empty(1, heads, tokens, size, device="meta"))
            yield Case(
                label, AttentionProblem(TYPICAL_LAYOUT, dtype, queries, False, *Scoring(1.0))
            )


kv_attention = define(KvAttention)
