"""The launches of attention over a float cache: teams for one token, and tiles for several."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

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
from .._plan.problem import SplitProblem
from .._plan.profiles import APPLE, Geometry, Profile, QueryTile, TileAttention, TokenAttention
from .attention import MOST_SUMS, SPLIT_EXTRAS, Scoring, team_for
from .norm import TYPICAL_NORM, NormKind

_MERGE_SIMDGROUPS = _EMBED_SIMDGROUPS = 4
# With more threads than this, fewer lanes share the splits of a run.
_MERGE_THREADS = 1 << 16
# Smaller heads are padded to this.
_LEAST_WIDTH = 64
_REQUIRED = ("queries", "key_cache", "value_cache", "length", "keep")
_NORMS = ("query_norm", "key_norm", "value_norm")
OPTIONAL_OPERANDS = ("sinks", "keys", "values", "cos", "sin", *_NORMS)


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


def usable_positions(capacity: int, positions: int, window: int, tokens: int) -> int:
    """A ring wraps only if that destroys no key still needed."""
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
        longest = (
            usable_positions(self.capacity, self.positions, scoring.window, self.tokens)
            - self.tokens
        )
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
        inputs = given(*_REQUIRED, *OPTIONAL_OPERANDS)
        if tokens > 1:
            made.append(Allocation((rows, key_size), self.dtype))
            lanes, lane_runs = team_for(max(key_size, value_size))
            arguments = (metal_type, self.wide, lanes, lane_runs, _EMBED_SIMDGROUPS)
            embed = Kernel("float_embed", arguments, _EMBED_SIMDGROUPS * LANES)
            groups = divide_up(self._embedded_rows * lanes, embed.threads)
            operands = (*given(*_REQUIRED[:-1], *OPTIONAL_OPERANDS[1:]), partial + 1)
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

    def example_sizes(self) -> tuple[int, int, int]:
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
