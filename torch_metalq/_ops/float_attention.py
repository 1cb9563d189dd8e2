"""Attention over a float cache, with norms, rotation and the write folded in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.bodies import emulates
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
from .._plan.operands import WIDE_LOAD_BYTES, Rows, present, strided_rows
from .._plan.problem import SplitProblem
from .._plan.profiles import APPLE, Geometry, Profile, QueryTile, TileAttention, TokenAttention
from .attention import MOST_SUMS, SPLIT_EXTRAS, Scoring, team_for
from .checks import check_float_dtype, check_layout
from .examples import CPU, Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, RmsNorm
from .operator import Case, Operator, Prepared, define, widened
from .rotary import Rotary

_LARGEST_HEAD = 512
# The shader counts positions, strides and the values of one head of the cache in 32 bits.
_LARGEST_COUNT = 2**31 - 1
_MERGE_SIMDGROUPS = _EMBED_SIMDGROUPS = 4
# With more threads than this, fewer lanes share the splits of a run.
_MERGE_THREADS = 1 << 16
# Smaller heads are padded to this.
_LEAST_WIDTH = 64
_REQUIRED = ("queries", "key_cache", "value_cache", "length", "keep")
_NORMS = ("query_norm", "key_norm", "value_norm")
_OPTIONAL = ("sinks", "keys", "values", "cos", "sin", *_NORMS)


def serves_heads(size: int) -> bool:
    """Whether keys or values may have heads of this size."""
    return 0 < size <= _LARGEST_HEAD and size % RUN_VALUES == 0


class Heads(NamedTuple):
    batch: int
    key_heads: int
    # The query heads to each of those.
    group: int
    key_size: int
    value_size: int


class _Cut(NamedTuple):
    """The template arguments of float_attend.metal."""

    team: int
    runs: int
    heads: int
    depth: int
    simdgroups: int

    @property
    def round_positions(self) -> int:
        return self.simdgroups * LANES // self.team * self.depth


class _Division(NamedTuple):
    attend: Kernel
    # The threadgroups that take each split of a key head's positions.
    tiles: int
    splits: int
    # As in float_attention_params.h.
    unsplit: int = 0


def _room(capacity: int, positions: int, window: int, tokens: int) -> int:
    """The positions that may be used. A ring wraps only if that destroys no key still needed."""
    return positions if 0 < window <= capacity + 1 - tokens else min(positions, capacity)


def _tile_bytes(tile: QueryTile, key_size: int, element: torch.dtype) -> int:
    """As in float_tile.h, with the diagonal matrices."""
    width = divide_up(key_size, tile.panel) * tile.panel
    staged = (tile.rows * width + tile.block * tile.panel) * element.itemsize
    return staged + tile.rows * (tile.block + 8) * 4 + (2 * tile.rows + tile.block) * 16


@dataclass(frozen=True)
class FloatAttentionProblem(SplitProblem):
    """The operands are the tensors that were given, in the schema's order."""

    dtype: torch.dtype
    heads: Heads
    capacity: int
    positions: int
    scoring: Scoring
    # The names of the optional ones.
    given: tuple[str, ...] = ()
    # Between sequences, heads and tokens: of the queries, the keys and the values.
    strides: tuple[int, ...] = (0,) * 9
    turned: int = 0
    angles_stride: int = 0
    norm: NormKind = TYPICAL_NORM
    tokens: int = 1
    # As in float_embed.metal.
    wide: bool = True

    def _cut(self, sizes: TokenAttention) -> _Cut:
        """With the most heads that can share a read."""
        heads = self.heads
        team, runs = team_for(max(heads.key_size, heads.value_size))
        # A lane's registers hold fewer heads of two runs, and fewer positions of more bytes.
        depths = sizes.depths[runs - 1 :]
        power = min(len(depths), power_of_two_from(heads.group).bit_length()) - 1
        shared = 1 << power
        simdgroups = min(sizes.simdgroups, MOST_SUMS // (shared * team * runs * RUN_VALUES))
        depth = max(1, 2 * depths[power] // (runs * self.dtype.itemsize))
        return _Cut(team, runs, shared, depth, simdgroups)

    @property
    def _seen(self) -> int:
        """The most positions that the tokens see together."""
        window = self.scoring.window
        return min(window + self.tokens - 1 if window else self.capacity, self.positions)

    def _token_division(self, profile: Profile) -> _Division:
        sizes, heads = profile.token_attention, self.heads
        cut = self._cut(sizes)
        arguments, threads = (METAL_TYPES[self.dtype], *cut), cut.simdgroups * LANES
        kernel = Kernel("float_attend", arguments, threads, registers=sizes.registers)
        tiles = divide_up(heads.group, cut.heads)
        most = max(1, sizes.busy_groups // (self.sharing(heads.batch) * heads.key_heads * tiles))
        unsplit = sizes.unsplit_rounds * cut.round_positions
        rounds = divide_up(self._seen, cut.round_positions) if self._seen > unsplit else 1
        return _Division(kernel, tiles, min(rounds, most), unsplit)

    def _tile(self, sizes: TileAttention, element: torch.dtype) -> QueryTile:
        """The smallest that holds a key head's queries, or else the largest."""
        _, _, group, key_size, value_size = self.heads
        fitting = [
            tile
            for tile in sizes.tiles
            if tile.panel < 2 * max(key_size, value_size, _LEAST_WIDTH)
            and _tile_bytes(tile, key_size, element) <= sizes.memory_bytes
            and tile.rows * value_size <= sizes.lane_sums * tile.threads
        ]
        rows = min(group * self.tokens, fitting[-1].rows)
        return next(tile for tile in fitting if tile.rows >= rows)

    def _tile_division(self, profile: Profile) -> _Division:
        # Matrix units that would round float32 are passed over for the Mac's text.
        if self.dtype == torch.float32 and not profile.attention.has_exact_tiles:
            profile = APPLE
        heads, sizes = self.heads, profile.tile_attention
        element = torch.float32 if emulates(profile, self.dtype) else self.dtype
        tile = self._tile(sizes, element)
        arguments: tuple[str | int, ...] = (
            *(METAL_TYPES[self.dtype], METAL_TYPES[element]),
            *(divide_up(size, tile.panel) for size in (heads.key_size, heads.value_size)),
            *(tile.rows, tile.simd_rows, tile.sharers, tile.block, tile.panel),
            *(min(sizes.step, tile.panel), sizes.loads_ahead),
        )
        includes = (f"{profile.primitives}/matrix_tile.h",)
        kernel = Kernel("float_attend_tile", arguments, tile.threads, (), tile.registers, includes)
        tiles = divide_up(heads.group * self.tokens, tile.rows)
        blocks = divide_up(self._seen, tile.block) if self._seen > sizes.unsplit_positions else 1
        splits = min(blocks, sizes.busy_groups // (heads.batch * heads.key_heads * tiles))
        return _Division(kernel, tiles, max(1, splits))

    @property
    def _embedded_rows(self) -> int:
        batch, key_heads, group, _, _ = self.heads
        return batch * self.tokens * key_heads * (group + 2 * ("keys" in self.given))

    def _params(self, division: _Division, rows: int, merge_team: int) -> tuple[int, ...]:
        heads, scoring = self.heads, self.scoring
        runs = heads.value_size // RUN_VALUES
        divisors = (heads.key_heads, division.tiles, division.splits, runs)
        inverse_sizes = (1 / heads.key_size, 1 / heads.value_size)
        reals = (scoring.scale, scoring.softcap, self.norm.eps, *inverse_sizes)
        longest = _room(self.capacity, self.positions, scoring.window, self.tokens) - self.tokens
        return (
            *(part for divisor in divisors for part in (divisor, divide_up(2**32, divisor))),
            *(merge_team.bit_length() - 1, self.tokens),
            *(rows, self._embedded_rows, heads.group, heads.key_size, heads.value_size),
            *(self.capacity, self.positions),
            *(scoring.window, longest, *self.strides, self.turned, self.angles_stride),
            *map(float_param, reals),
            int(self.norm.one_plus),
            *(int(name in self.given) for name in ("sinks", "keys", *_NORMS)),
            *(division.unsplit, int(self.is_apart)),
        )

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        (batch, key_heads, group, key_size, value_size), tokens = self.heads, self.tokens
        rows, metal_type = batch * tokens * key_heads * group, METAL_TYPES[self.dtype]
        made = [Allocation((batch, tokens, key_heads * group, value_size), self.dtype)]
        if rows == 0:
            return Plan(tuple(made), ())
        division = self._token_division(profile) if tokens == 1 else self._tile_division(profile)
        attend, tiles, splits, _ = division
        runs = rows * value_size // RUN_VALUES
        lanes = divide_up(_MERGE_THREADS, runs // batch * self.sharing(batch))
        team = min(LANES, *map(power_of_two_from, (splits, lanes)))
        params, names = self._params(division, rows, team), _REQUIRED + self.given

        def given(*wanted: str) -> tuple[int, ...]:
            """The queries stand in for what is absent."""
            return tuple(names.index(name) if name in names else 0 for name in wanted)

        # The result stands in for splits that are not made.
        y, partial, launches = len(names), len(names) + (splits > 1), []
        if splits > 1:
            made.append(Allocation((rows, splits, value_size + SPLIT_EXTRAS), torch.float32))
        inputs = given(*_REQUIRED, *_OPTIONAL)
        if tokens > 1:
            made.append(Allocation((rows, key_size), self.dtype))
            lanes, lane_runs = team_for(max(key_size, value_size))
            arguments = (metal_type, self.wide, lanes, lane_runs, _EMBED_SIMDGROUPS)
            embed = Kernel("float_embed", arguments, _EMBED_SIMDGROUPS * LANES)
            groups = divide_up(self._embedded_rows * lanes, embed.threads)
            operands = (*given(*_REQUIRED[:-1], *_OPTIONAL[1:]), partial + 1)
            launches.append(Launch(embed, groups, operands, params))
            inputs = (partial + 1, *given(*_REQUIRED[1:], "sinks"))
        groups = batch * key_heads * tiles * splits
        launches.append(Launch(attend, groups, (*inputs, y, partial), params))
        if splits > 1:
            merge = Kernel(
                "float_merge", (metal_type, _MERGE_SIMDGROUPS), _MERGE_SIMDGROUPS * LANES
            )
            launches.append(
                Launch(merge, divide_up(runs * team, merge.threads), (partial, y), params)
            )
        return Plan(tuple(made), tuple(launches))

    def _example_sizes(self) -> tuple[int, int, int]:
        """A small group, count of tokens and window that get the same kernels on a Mac."""
        group, tokens = self.heads.group, self.tokens
        if tokens == 1:
            cut, splits = self._cut(APPLE.token_attention), self._token_division(APPLE).splits
            rounds = APPLE.token_attention.unsplit_rounds + (splits > 1)
            return min(group, 2 * cut.heads - 1), 1, rounds * cut.round_positions - 1
        sizes, is_split = APPLE.tile_attention, self._tile_division(APPLE).splits > 1
        if group * tokens > (most := sizes.tiles[-1].rows):
            group, tokens = 3, most // 3 + 2
        return group, tokens, sizes.unsplit_positions - tokens + is_split * LANES


@dataclass(eq=False)
class FloatAttention(Operator):
    """Causal attention of the tokens from position `length` on, to `[batch, tokens, heads, Dv]`.

    Position p is in slot p % capacity, and `keep[:, p]` is False if it is padding. The queries and
    `keys` are normalised and then rotated, and `values` normalised. The last two are written to the
    tokens' slots; without them, the cache must hold those already. A query that sees nothing gives
    zeros. Positions may pass the capacity only if that is at least `window + tokens - 1`. If the
    length does not fit, nothing is written: the CPU raises and a GPU gives NaN.

    As in torch's attention, a value that is not finite may spoil the call's earlier tokens too,
    unless it is padding.
    """

    name, writes = "_attention", ("key_cache", "value_cache")

    queries: Tensor
    key_cache: Tensor
    value_cache: Tensor
    length: Tensor
    keep: Tensor
    scale: float
    window: int = 0
    softcap: float = 0.0
    sinks: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False
    value_norm: Tensor | None = None

    def _expect(
        self, name: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        if (tensor := getattr(self, name)) is None:
            return
        if tensor.device != self.queries.device:
            raise ValueError(
                f"{name} is on {tensor.device} but the queries are on {self.queries.device}"
            )
        check_layout(tensor, name, dtype or self.queries.dtype, *shapes)

    @property
    def _ring_window(self) -> int:
        """A cache that has yet to grow to its window does not wrap, and so hides nothing."""
        return self.window if self.window <= self.key_cache.shape[2] else 0

    def _check_cache(self) -> None:
        batch, heads, tokens, size = self.queries.shape
        (_, key_heads, capacity, _), value_size = self.key_cache.shape, self.value_cache.shape[3]
        self._expect("key_cache", (batch, key_heads, capacity, size))
        self._expect("value_cache", (batch, key_heads, capacity, value_size))
        if not (serves_heads(size) and serves_heads(value_size)):
            raise ValueError(
                f"head sizes must be multiples of {RUN_VALUES} up to {_LARGEST_HEAD}, "
                f"got {size} and {value_size}"
            )
        if not 0 < key_heads <= heads or heads % key_heads:
            raise ValueError(f"{heads} query heads cannot share {key_heads} key heads")
        # See `quotient` in float_attention_params.h.
        if batch * heads * max(heads, 4 * tokens) > _LARGEST_COUNT:
            raise ValueError(
                f"a batch of {batch} x {tokens} tokens with {heads} heads is too large"
            )
        if not 0 < capacity <= (most := _LARGEST_COUNT // max(size, value_size)):
            raise ValueError(f"the cache must have from 1 to {most} slots, got {capacity}")
        if not (self.key_cache.is_contiguous() and self.value_cache.is_contiguous()):
            raise ValueError("the caches are written in place, so they must be contiguous")
        if self.window < 0:
            raise ValueError(f"window must be 0 or more, got {self.window}")

    def check(self) -> Allocation:
        queries, keep, cos = self.queries, self.keep, self.cos
        check_float_dtype(queries.dtype, "queries")
        if queries.dim() != 4 or queries.shape[2] == 0:
            raise ValueError(
                "queries must have shape [batch, heads, tokens, D], with at least one token; "
                f"got {list(queries.shape)}"
            )
        if self.key_cache.dim() != 4 or self.value_cache.dim() != 4:
            raise ValueError(
                "the caches must have shape [batch, heads, capacity, D], got "
                f"{list(self.key_cache.shape)} and {list(self.value_cache.shape)}"
            )
        self._check_cache()
        batch, heads, tokens, size = queries.shape
        _, key_heads, _, value_size = self.value_cache.shape
        self._expect("length", (1,), dtype=torch.int64)
        if keep.dim() != 2 or not 0 < keep.shape[1] <= _LARGEST_COUNT:
            raise ValueError(f"keep must have shape [batch, positions], got {list(keep.shape)}")
        self._expect("keep", (batch, keep.shape[1]), dtype=torch.bool)
        if self.softcap < 0:
            raise ValueError(f"softcap must not be negative, got {self.softcap}")
        for first, second in (("keys", "values"), ("cos", "sin")):
            if (getattr(self, first) is None) != (getattr(self, second) is None):
                raise ValueError(f"{first} and {second} must be given together")
        self._expect("sinks", (heads,))
        self._expect("keys", (batch, key_heads, tokens, size))
        self._expect("values", (batch, key_heads, tokens, value_size))
        self._expect("query_norm", (size,))
        self._expect("key_norm", (size,))
        self._expect("value_norm", (value_size,))
        if cos is not None and self.sin is not None:
            Rotary(queries, cos, self.sin).check()
        return Allocation((batch, tokens, heads, value_size), queries.dtype)

    def _normalised(self, x: Tensor, norm: Tensor | None) -> Tensor:
        x = widened(x)
        return (
            x if norm is None else RmsNorm(x, norm, self.norm_eps, self.norm_one_plus).reference()
        )

    def _embedded(self, x: Tensor, norm: Tensor | None) -> Tensor:
        x = self._normalised(x, norm)
        if self.cos is not None and self.sin is not None:
            x = Rotary(x, self.cos, self.sin).reference()
        return x

    def _slots(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.keep.device) % self.key_cache.shape[2]

    def reference(self) -> Tensor:
        batch, key_heads, capacity, value_size = self.value_cache.shape
        (_, heads, tokens, _), positions = self.queries.shape, self.keep.shape[1]
        dtype, device = self.queries.dtype, self.keep.device
        if batch == 0:
            return self.queries.new_empty((batch, tokens, heads, value_size))
        length, window = int(self.length), self._ring_window
        end = length + tokens
        if length < 0 or end > _room(capacity, positions, window, tokens):
            raise IndexError(
                f"a step of {tokens} from position {length} does not fit a cache of {capacity} "
                f"slots with a window of {window} and a mask of {positions} positions"
            )
        if self.keys is not None and self.values is not None:
            slots = self._slots(length, end)
            self.key_cache[:, :, slots] = self._embedded(self.keys, self.key_norm).to(dtype)
            self.value_cache[:, :, slots] = self._normalised(self.values, self.value_norm).to(dtype)

        oldest = max(0, length + 1 - window) if window else 0
        slots, padding = self._slots(oldest, end), ~self.keep[:, None, None, None, oldest:end]
        seen = torch.arange(oldest, end, device=device)
        behind = seen[-tokens:, None] - seen
        hidden = padding | (behind < 0) | (behind >= (window or end))
        keys, values = (widened(c[:, :, None, slots]) for c in (self.key_cache, self.value_cache))
        queries = self._embedded(self.queries, self.query_norm)
        scores = queries.unflatten(1, (key_heads, -1)) @ keys.mT * self.scale
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        # A sink that is below any score takes all the weight of a query that sees nothing.
        sinks = scores.new_full((*scores.shape[:4], 1), torch.finfo(scores.dtype).min)
        if self.sinks is not None:
            sinks = sinks.maximum(self.sinks.reshape(key_heads, -1, 1, 1))
        weights = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks], -1).softmax(-1)
        out = weights[..., :-1] @ values.masked_fill(padding.mT, 0)
        return out.flatten(1, 2).transpose(1, 2).to(dtype).contiguous()

    def prepare(self) -> Prepared:
        caches = (self.key_cache, self.value_cache)
        if not all(Rows(cache, 1, 0).is_aligned(WIDE_LOAD_BYTES) for cache in caches):
            raise ValueError(f"the caches must start at a multiple of {WIDE_LOAD_BYTES} bytes")
        vectors = [
            strided_rows(x if max(x.stride()) <= _LARGEST_COUNT else x.contiguous())
            for x in (self.queries, self.keys, self.values)
            if x is not None
        ]
        queries, *token = (x for x, _ in vectors)
        strides = [stride for _, rows in vectors for stride in rows.strides]
        _, heads, tokens, size = queries.shape
        batch, key_heads, capacity, value_size = self.value_cache.shape
        sequences, _, turned = (1, 1, 0) if self.cos is None else self.cos.shape
        rest = present(self.cos, self.sin, self.query_norm, self.key_norm, self.value_norm)
        wide = tokens == 1 or (
            all(stride % RUN_VALUES == 0 for stride in (*strides, turned // 2))
            and all(Rows(x, 1, 0).is_aligned(WIDE_LOAD_BYTES) for x in (queries, *token, *rest))
        )
        problem = FloatAttentionProblem(
            queries.dtype,
            Heads(batch, key_heads, heads // key_heads, size, value_size),
            capacity,
            self.keep.shape[1],
            Scoring(self.scale, self._ring_window, self.softcap),
            tuple(name for name in _OPTIONAL if getattr(self, name) is not None),
            (*strides, *[0] * 6)[:9],
            turned,
            tokens * turned if sequences > 1 else 0,
            NormKind(self.norm_eps, self.norm_one_plus),
            tokens,
            wide,
        )
        state = present(self.length, self.keep, self.sinks)
        return problem, [queries, *caches, *state, *token, *rest]

    def outcome(self, result: Tensor) -> Tensor:
        """The result, and the tokens' slots."""
        slots = self._slots(int(self.length), int(self.length) + self.queries.shape[2])
        parts = (result, self.key_cache[:, :, slots], self.value_cache[:, :, slots])
        return torch.cat([part.flatten().double() for part in parts])

    @classmethod
    def example(cls, problem: FloatAttentionProblem, geometry: None) -> Self:
        """The ring has wrapped round, and the window and padding hide some of it."""
        data, (_, _, _, size, value_size) = Data(problem.dtype), problem.heads
        group, tokens, window = problem._example_sizes()
        capacity, length = window + tokens + 2, window + window // 2
        is_wide = problem.wide and tokens > 1
        turned = size - size % (2 * RUN_VALUES) if is_wide else size - 2
        angles = data.normal(1, tokens, turned)
        cos, sin = (angles.cos(), angles.sin()) if turned else (None, None)
        return cls(
            data.normal(1, 2 * group, tokens, size),
            data.normal(1, 2, capacity, size),
            data.normal(1, 2, capacity, value_size) + 1,
            torch.tensor([length], device=CPU),
            torch.arange(length + tokens - 1, -1, -1, device=CPU)[None] % 7 != 3,
            *Scoring(size**-0.5, window, softcap=5.0),
            data.normal(2 * group),
            data.normal(1, 2, tokens, size),
            data.normal(1, 2, tokens, value_size),
            cos,
            sin,
            data.normal(size),
            data.normal(size),
            EXAMPLE_EPS,
            problem.norm.one_plus,
            data.normal(value_size),
        )

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        problem = FloatAttentionProblem(dtype, Heads(1, 8, 4, 128, 128), 4096, 4096, Scoring(1.0))
        yield Case("float attention", problem)
        yield Case("float attention, a prompt", replace(problem, tokens=512))


float_attention = define(FloatAttention)
