"""One token's attention over a float cache, with norms, rotation and the write folded in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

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
)
from .._plan.operands import WIDE_LOAD_BYTES, Rows, present, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import APPLE, Geometry, Profile, TokenAttention
from .attention import MOST_SUMS, SPLIT_EXTRAS, Scoring, team_for
from .checks import check_float_dtype, check_layout
from .examples import CPU, Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS, TYPICAL_NORM, NormKind, RmsNorm
from .operator import Case, Operator, Prepared, define, widened
from .rotary import Rotary

_LARGEST_HEAD = 512
# The shader counts positions, strides and the values of one head of the cache in 32 bits.
_LARGEST_COUNT = 2**31 - 1
_MERGE_SIMDGROUPS = 4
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


@dataclass(frozen=True)
class FloatAttentionProblem(Problem):
    """The operands are the tensors that were given, in the schema's order."""

    dtype: torch.dtype
    heads: Heads
    capacity: int
    positions: int
    scoring: Scoring
    # The names of the optional ones.
    given: tuple[str, ...] = ()
    # From sequence to sequence and from head to head: of the queries, the keys and the values.
    strides: tuple[int, ...] = (0,) * 6
    turned: int = 0
    angles_stride: int = 0
    norm: NormKind = TYPICAL_NORM

    def _cuts(self, sizes: TokenAttention) -> Iterator[_Cut]:
        """By rising heads that share a read."""
        heads = self.heads
        team, runs = team_for(max(heads.key_size, heads.value_size))
        # A lane's registers hold fewer heads of two runs, and fewer positions of more bytes.
        for power, depth in enumerate(sizes.depths[runs - 1 :]):
            shared = 1 << power
            if shared < 2 * heads.group:
                simdgroups = min(sizes.simdgroups, MOST_SUMS // (shared * team * runs * RUN_VALUES))
                depth = max(1, 2 * depth // (runs * self.dtype.itemsize))
                yield _Cut(team, runs, shared, depth, simdgroups)

    def _division(self, sizes: TokenAttention) -> tuple[_Cut, int, int]:
        """The cut, how many threadgroups take each split of the sequence, and the splits."""
        heads, seen = self.heads, min(self.scoring.window or self.capacity, self.positions)
        for cut in self._cuts(sizes):
            tiles = heads.batch * heads.key_heads * divide_up(heads.group, cut.heads)
            rounds = divide_up(seen, cut.round_positions)
            splits = rounds if rounds > sizes.unsplit_rounds else 1
            if tiles * splits <= sizes.spread_groups:
                break
        return cut, tiles, max(1, min(splits, sizes.busy_groups // tiles))

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        heads, scoring, sizes = self.heads, self.scoring, profile.token_attention
        rows = heads.batch * heads.key_heads * heads.group
        shape = (heads.batch, 1, heads.key_heads * heads.group, heads.value_size)
        out = Allocation(shape, self.dtype)
        if rows == 0:
            return Plan((out,), ())
        cut, tiles, splits = self._division(sizes)
        runs = heads.value_size // RUN_VALUES
        divisors = (heads.key_heads, divide_up(heads.group, cut.heads), splits, runs)
        inverse_sizes = (1 / heads.key_size, 1 / heads.value_size)
        reals = (scoring.scale, scoring.softcap, self.norm.eps, *inverse_sizes)
        params = (
            *(part for divisor in divisors for part in (divisor, divide_up(2**32, divisor))),
            *(rows, heads.group, heads.key_size, heads.value_size, self.capacity, self.positions),
            *(scoring.window, *self.strides, self.turned, self.angles_stride),
            *map(float_param, reals),
            int(self.norm.one_plus),
            *(int(name in self.given) for name in ("sinks", "keys", *_NORMS)),
        )

        names, metal_type = _REQUIRED + self.given, METAL_TYPES[self.dtype]
        # The queries stand in for what is absent, and the result for splits that are not made.
        inputs = (names.index(name) if name in names else 0 for name in _REQUIRED + _OPTIONAL)
        y, partial = len(names), len(names) + (splits > 1)
        kernel = Kernel(
            "float_attend", (metal_type, *cut), cut.simdgroups * LANES, registers=sizes.registers
        )
        attend = Launch(kernel, tiles * splits, (*inputs, y, partial), params)
        if splits == 1:
            return Plan((out,), (attend,))
        merge = Launch(
            Kernel("float_merge", (metal_type, _MERGE_SIMDGROUPS), _MERGE_SIMDGROUPS * LANES),
            divide_up(rows * runs, _MERGE_SIMDGROUPS),
            (partial, y),
            params,
        )
        scratch = Allocation((rows, splits, heads.value_size + SPLIT_EXTRAS), torch.float32)
        return Plan((out, scratch), (attend, merge))


@dataclass(eq=False)
class FloatAttention(Operator):
    """Attention of the token at position `length`, to `[batch, 1, heads, Dv]`.

    Position p is in slot p % capacity, and `keep[:, p]` is False if it is padding. The queries and
    `keys` are normalised and then rotated, and `values` normalised. The last two are written to the
    token's slot; without them, the cache must hold it already. A query that sees nothing gives
    zeros. If the length does not fit, nothing is written: the CPU raises and a GPU gives NaN.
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
        batch, heads, _, size = self.queries.shape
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
        if batch * heads * heads > _LARGEST_COUNT:
            raise ValueError(f"a batch of {batch} with {heads} heads is too large")
        if not 0 < capacity <= (most := _LARGEST_COUNT // max(size, value_size)):
            raise ValueError(f"the cache must have from 1 to {most} slots, got {capacity}")
        if not (self.key_cache.is_contiguous() and self.value_cache.is_contiguous()):
            raise ValueError("the caches are written in place, so they must be contiguous")
        if self.window < 0:
            raise ValueError(f"window must be 0 or more, got {self.window}")

    def check(self) -> Allocation:
        queries, keep, cos = self.queries, self.keep, self.cos
        check_float_dtype(queries.dtype, "queries")
        if queries.dim() != 4 or queries.shape[2] != 1:
            raise ValueError(
                f"queries must have shape [batch, heads, 1, D], got {list(queries.shape)}"
            )
        if self.key_cache.dim() != 4 or self.value_cache.dim() != 4:
            raise ValueError(
                "the caches must have shape [batch, heads, capacity, D], got "
                f"{list(self.key_cache.shape)} and {list(self.value_cache.shape)}"
            )
        self._check_cache()
        batch, heads, _, size = queries.shape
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
        self._expect("keys", (batch, key_heads, 1, size))
        self._expect("values", (batch, key_heads, 1, value_size))
        self._expect("query_norm", (size,))
        self._expect("key_norm", (size,))
        self._expect("value_norm", (value_size,))
        if cos is not None and self.sin is not None:
            Rotary(queries, cos, self.sin).check()
        return Allocation((batch, 1, heads, value_size), queries.dtype)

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

    def reference(self) -> Tensor:
        batch, key_heads, capacity, value_size = self.value_cache.shape
        shape, positions = (batch, 1, self.queries.shape[1], value_size), self.keep.shape[1]
        if batch == 0:
            return self.queries.new_empty(shape)
        length, window = int(self.length), self._ring_window
        if not 0 <= length < positions or (not window and length >= capacity):
            raise IndexError(
                f"position {length} does not fit a cache of {capacity} slots with a window of "
                f"{window} and a mask of {positions} positions"
            )
        if self.keys is not None and self.values is not None:
            slot = length % capacity
            self.key_cache[:, :, slot] = self._embedded(self.keys, self.key_norm)[:, :, 0]
            self.value_cache[:, :, slot] = self._normalised(self.values, self.value_norm)[:, :, 0]

        oldest = max(0, length + 1 - window) if window else 0
        slots = torch.arange(oldest, length + 1, device=self.keep.device) % capacity
        hidden = ~self.keep[:, None, None, oldest : length + 1]
        keys, values = (widened(cache[:, :, slots]) for cache in (self.key_cache, self.value_cache))
        queries = self._embedded(self.queries, self.query_norm)[:, :, 0]
        scores = queries.unflatten(1, (key_heads, -1)) @ keys.mT * self.scale
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        # A sink that is below any score takes all the weight of a query that sees nothing.
        sinks = scores.new_full((*scores.shape[:3], 1), torch.finfo(scores.dtype).min)
        if self.sinks is not None:
            sinks = sinks.maximum(self.sinks.reshape(key_heads, -1, 1))
        weights = torch.cat([scores.masked_fill(hidden, -torch.inf), sinks], -1).softmax(-1)
        out = weights[..., :-1] @ values.masked_fill(hidden.mT, 0)
        return out.reshape(shape).to(self.queries.dtype)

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
        strides = [stride for _, rows in vectors for stride in rows.strides[:2]]
        _, heads, _, size = queries.shape
        batch, key_heads, capacity, value_size = self.value_cache.shape
        sequences, _, turned = (1, 1, 0) if self.cos is None else self.cos.shape
        problem = FloatAttentionProblem(
            queries.dtype,
            Heads(batch, key_heads, heads // key_heads, size, value_size),
            capacity,
            self.keep.shape[1],
            Scoring(self.scale, self._ring_window, self.softcap),
            tuple(name for name in _OPTIONAL if getattr(self, name) is not None),
            (*strides, 0, 0, 0, 0)[:6],
            turned,
            turned if sequences > 1 else 0,
            NormKind(self.norm_eps, self.norm_one_plus),
        )
        rest = present(self.cos, self.sin, self.query_norm, self.key_norm, self.value_norm)
        state = present(self.length, self.keep, self.sinks)
        return problem, [queries, *caches, *state, *token, *rest]

    def outcome(self, result: Tensor) -> Tensor:
        """The result, and the token's slot."""
        slot = int(self.length) % self.key_cache.shape[2]
        parts = (result, self.key_cache[:, :, slot], self.value_cache[:, :, slot])
        return torch.cat([part.flatten().double() for part in parts])

    @classmethod
    def example(cls, problem: FloatAttentionProblem, geometry: None) -> Self:
        """The ring has wrapped round, and the window and padding hide some of it."""
        sizes, data = APPLE.token_attention, Data(problem.dtype)
        cut, _, splits = problem._division(sizes)
        window = (sizes.unsplit_rounds + (splits > 1)) * cut.round_positions - 1
        capacity, length = window + 3, window + window // 2
        _, _, group, size, value_size = problem.heads
        heads = 2 * min(group, 2 * cut.heads - 1)
        angles = data.normal(1, 1, size - 2)
        return cls(
            data.normal(1, heads, 1, size),
            data.normal(1, 2, capacity, size),
            data.normal(1, 2, capacity, value_size) + 1,
            torch.tensor([length], device=CPU),
            torch.arange(length, -1, -1, device=CPU)[None] % 7 != 3,
            *Scoring(size**-0.5, window, softcap=5.0),
            data.normal(heads),
            data.normal(1, 2, 1, size),
            data.normal(1, 2, 1, value_size),
            angles.cos(),
            angles.sin(),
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


float_attention = define(FloatAttention)
