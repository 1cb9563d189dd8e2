"""Attention over a cache of latents, from which one packed matrix makes each head's key and value.

The matrix is *absorbed*: its keys' rows are applied to the query, and its values' rows to the
weighted sum of latents. So it is read once for a token, however long the cache is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format, decode, find_format
from .._plan.launch import (
    GROUP_VALUES,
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
from .._plan.operands import (
    WIDE_LOAD_BYTES,
    StridedRows,
    as_rows,
    present,
    starts_aligned,
    strided_rows,
    weight_rows,
)
from .._plan.problem import SplitProblem
from .._plan.profiles import Geometry, Profile
from .attention import SPLIT_EXTRAS
from .checks import check_device, check_float_dtype, check_layout, check_matrix
from .examples import CPU, Data
from .norm import DEFAULT_EPS, EXAMPLE_EPS, NormKind, RmsNorm
from .operator import Case, Operator, Prepared, define, in_a_row, widened

_LARGEST_LATENT, _LARGEST_ROTARY = 512, 2 * LANES
# The shaders count the queries, and the values of one sequence's cache, in 32 bits.
_LARGEST_COUNT = 2**31 - 1
# In latent_absorb.metal and latent_expand.metal.
_PRODUCT_SIMDGROUPS, _ABSORB_TEAM, _EXPAND_ROWS = 8, 16, 4
# In latent_attend.metal. A lane's registers hold no more heads, and no more bytes of a column.
_ATTEND_SIMDGROUPS, _HEADS_AT_ONCE, _BYTES_AT_ONCE = 4, 2, 4
# A sequence is split until there are about this many simdgroups, but into no shorter shares.
_BUSY_SIMDGROUPS, _LEAST_SHARE = 512, 16
_MOST_SPLITS = 64


def serves_latents(size: int, rotary_size: int) -> bool:
    """Whether the two caches may have these widths."""
    limits = ((size, GROUP_VALUES, _LARGEST_LATENT), (rotary_size, RUN_VALUES, _LARGEST_ROTARY))
    return all(0 < width <= most and width % step == 0 for width, step, most in limits)


class LatentSizes(NamedTuple):
    batch: int
    tokens: int
    heads: int
    # Of a head's key without its rotary part, of that part, of a latent, and of a head's value.
    key: int
    rotary: int
    latent: int
    value: int


class Rotation(NamedTuple):
    dtype: torch.dtype
    parts_pairs: bool


@dataclass(frozen=True)
class LatentProblem(SplitProblem):
    """The operands are the tensors that were given, in the schema's order."""

    format: Format
    dtype: torch.dtype
    sizes: LatentSizes
    capacity: int
    positions: int
    # Of the first four tensors, the cosines and the sines.
    layouts: tuple[StridedRows, ...]
    weight_stride: int
    scale: float = 1.0
    norm: NormKind | None = None
    rotation: Rotation | None = None

    @classmethod
    def typical(cls, format: Format, dtype: torch.dtype, sizes: LatentSizes, room: int) -> Self:
        tokens = sizes.batch * sizes.tokens
        layouts = (
            *(StridedRows.adjacent(tokens * sizes.heads, n) for n in (sizes.key, sizes.rotary)),
            *(StridedRows.adjacent(tokens, n) for n in (sizes.latent, *[sizes.rotary] * 3)),
        )
        return cls(format, dtype, sizes, room, room, layouts, format.row_bytes(sizes.latent))

    def _params(self, splits: int) -> tuple[int, ...]:
        sizes, (eps, one_plus) = self.sizes, self.norm or (0, False)
        return (
            *(number for layout in self.layouts for number in layout.params),
            *(sizes.heads, sizes.tokens, sizes.value, self.weight_stride),
            *(self.capacity, self.positions, splits, _LEAST_SHARE),
            *(float_param(self.scale), float_param(eps), int(self.norm is not None), int(one_plus)),
            *(int(self.rotation is not None), int(bool(self.rotation and self.rotation[1]))),
            int(self.is_apart),
        )

    def _kernels(self) -> tuple[Kernel, Kernel, Kernel]:
        metal_type, simdgroups = METAL_TYPES[self.dtype], _PRODUCT_SIMDGROUPS
        angle_type = METAL_TYPES[self.rotation.dtype] if self.rotation else metal_type

        def product(family: str, *arguments: str | int) -> Kernel:
            every = (self.format._decoder, metal_type, *arguments, simdgroups)
            return Kernel(family, every, simdgroups * LANES, (self.format._header,))

        runs = divide_up(self.sizes.latent, LANES * RUN_VALUES)
        cut = (runs, _HEADS_AT_ONCE, _BYTES_AT_ONCE // self.dtype.itemsize, _ATTEND_SIMDGROUPS)
        team = _LARGEST_LATENT // RUN_VALUES // simdgroups
        return (
            product("latent_absorb", angle_type, _ABSORB_TEAM),
            Kernel("latent_attend", (metal_type, *cut), _ATTEND_SIMDGROUPS * LANES),
            product("latent_expand", team, _EXPAND_ROWS),
        )

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        sizes = self.sizes
        out = Allocation((sizes.batch, sizes.tokens, sizes.heads, sizes.value), self.dtype)
        if (tokens := sizes.batch * sizes.tokens) == 0:
            return Plan((out,), ())
        queries, tiles = tokens * sizes.heads, tokens * divide_up(sizes.heads, _HEADS_AT_ONCE)
        most = min(_MOST_SPLITS, divide_up(self.capacity, _LEAST_SHARE))
        splits = min(
            most, divide_up(_BUSY_SIMDGROUPS, tiles // sizes.batch * self.sharing(sizes.batch))
        )

        caches, (length, keep, weight) = (4, 5), range(6, 9)
        y = 9 + (self.norm is not None) + 2 * (self.rotation is not None)
        absorbed, partial = y + 1, y + 2
        # The queries stand in for what is absent.
        norm, angles = 9 if self.norm else 0, (y - 2, y - 1) if self.rotation else (0, 0)
        groups = (
            queries * divide_up(sizes.latent, _ABSORB_TEAM * RUN_VALUES) + tokens,
            divide_up(tiles * splits, _ATTEND_SIMDGROUPS),
            queries * divide_up(sizes.value, _PRODUCT_SIMDGROUPS * _EXPAND_ROWS),
        )
        operands = (
            (*range(4), *caches, length, weight, norm, *angles, absorbed),
            (absorbed, *caches, length, keep, partial),
            (partial, length, weight, keep, y),
        )
        launches = map(Launch, self._kernels(), groups, operands, [self._params(splits)] * 3)
        shapes = (
            (queries, sizes.latent + sizes.rotary),
            (queries, splits, sizes.latent + SPLIT_EXTRAS),
        )
        scratch = (Allocation(shape, torch.float32) for shape in shapes)
        return Plan((out, *scratch), tuple(launches))


@dataclass(eq=False)
class LatentAttention(Operator):
    """Causal attention of T tokens from position `length` on, to `[batch, T, heads, Dv]`.

    A head's rows of `packed` make its key and then its value from a latent, and the rotary key,
    which the heads share, ends each key. The tokens' `latents` and `rotary_keys` are written to the
    caches, the first through any norm. `cos` and `sin` turn each pair of neighbours in the rotary
    queries and keys; with `parts_pairs`, all the first of the results then come before the second.

    `keep[:, p]` is False if position p is padding, and a query that sees nothing gives zeros. If
    the tokens do not fit, nothing is written: the CPU raises and a GPU gives NaN.
    """

    name, matrices, writes = "_latent_attention", ("packed",), ("latent_cache", "rotary_cache")

    # These four are [batch, heads or 1, T, D], and the caches [batch, 1, capacity, D].
    queries: Tensor
    rotary_queries: Tensor
    latents: Tensor
    rotary_keys: Tensor
    latent_cache: Tensor
    rotary_cache: Tensor
    length: Tensor
    keep: Tensor
    packed: Tensor
    format: str
    scale: float
    norm_weight: Tensor | None = None
    norm_eps: float = DEFAULT_EPS
    norm_one_plus: bool = False
    cos: Tensor | None = None
    sin: Tensor | None = None
    parts_pairs: bool = False

    @property
    def sizes(self) -> LatentSizes:
        batch, heads, tokens, key = self.queries.shape
        widths = (self.rotary_cache.shape[3], self.latent_cache.shape[3])
        return LatentSizes(batch, tokens, heads, key, *widths, len(self.packed) // heads - key)

    def _check_sizes(self) -> None:
        ranks = {"queries": 4, "latent_cache": 4, "rotary_cache": 4, "keep": 2}
        for name, rank in ranks.items():
            if len(shape := getattr(self, name).shape) != rank:
                raise ValueError(f"{name} must have {rank} dimensions, got shape {list(shape)}")
        _, width = check_matrix(self.packed, self.format)
        (_, heads, _, key), rows = self.queries.shape, len(self.packed)
        if not (heads and key) or rows % heads or rows <= heads * key:
            raise ValueError(
                f"{rows} rows cannot make values, and keys of {key}, for {heads} heads"
            )
        sizes, capacity = self.sizes, self.latent_cache.shape[2]
        if not serves_latents(sizes.latent, sizes.rotary):
            raise ValueError(
                f"a latent must be a multiple of {GROUP_VALUES} up to {_LARGEST_LATENT}, and a "
                f"rotary key of {RUN_VALUES} up to {_LARGEST_ROTARY}; "
                f"got {sizes.latent} and {sizes.rotary}"
            )
        if width != sizes.latent:
            raise ValueError(f"the weight's rows hold {width} values, and a latent {sizes.latent}")
        if not 0 < capacity <= (most := _LARGEST_COUNT // _LARGEST_LATENT):
            raise ValueError(f"the cache must have from 1 to {most} slots, got {capacity}")
        if sizes.batch * sizes.tokens * rows > _LARGEST_COUNT:
            raise ValueError(f"a batch of {sizes.batch} with {sizes.tokens} tokens is too large")

    def check(self) -> Allocation:
        dtype = self.queries.dtype
        check_float_dtype(dtype, "queries")
        self._check_sizes()
        if (self.cos is None) != (self.sin is None) or (self.parts_pairs and self.cos is None):
            raise ValueError("cos and sin must be given together, and parts_pairs needs them")
        angles = dtype if self.cos is None else self.cos.dtype
        check_float_dtype(angles, "cos")
        batch, tokens, heads, key, rotary, latent, value = self.sizes
        capacity = self.latent_cache.shape[2]
        expected = {
            "queries": (dtype, [batch, heads, tokens, key]),
            "rotary_queries": (dtype, [batch, heads, tokens, rotary]),
            "latents": (dtype, [batch, 1, tokens, latent]),
            "rotary_keys": (dtype, [batch, 1, tokens, rotary]),
            "latent_cache": (dtype, [batch, 1, capacity, latent]),
            "rotary_cache": (dtype, [batch, 1, capacity, rotary]),
            "length": (torch.int64, [1]),
            "keep": (torch.bool, [batch, self.keep.shape[1]]),
            "norm_weight": (dtype, [latent]),
            **dict.fromkeys(("cos", "sin"), (angles, [batch, tokens, rotary // 2])),
        }
        for name, (kind, shape) in expected.items():
            if (tensor := getattr(self, name)) is not None:
                check_device(tensor, name, self.packed)
                check_layout(tensor, name, kind, shape)
        if not (self.latent_cache.is_contiguous() and self.rotary_cache.is_contiguous()):
            raise ValueError("the caches are written in place, so they must be contiguous")
        return Allocation((batch, tokens, heads, value), dtype)

    def _rotated(self, x: Tensor) -> Tensor:
        if self.cos is None or self.sin is None:
            return widened(x)
        cos, sin, pairs = self.cos[:, None], self.sin[:, None], widened(x).unflatten(3, (-1, 2))
        first, second = pairs.unbind(4)
        turned = (first * cos - second * sin, second * cos + first * sin)
        return torch.stack(turned, 3 if self.parts_pairs else 4).flatten(3)

    def _cache_tokens(self) -> int:
        """Says how many positions the caches then hold."""
        first, tokens, latents = int(self.length), self.sizes.tokens, self.latents
        capacity, positions = self.latent_cache.shape[2], self.keep.shape[1]
        if not 0 <= first <= min(capacity, positions) - tokens:
            raise IndexError(
                f"{tokens} tokens from position {first} do not fit a cache of {capacity} slots "
                f"and a mask of {positions} positions"
            )
        if self.norm_weight is not None:
            latents = RmsNorm(latents, *self.arguments[11:14]).reference()
        self.latent_cache[:, :, first : first + tokens] = latents
        self.rotary_cache[:, :, first : first + tokens] = self._rotated(self.rotary_keys)
        return first + tokens

    def reference(self) -> Tensor:
        batch, tokens, heads, key, _, latent, value = self.sizes
        if batch * tokens == 0:
            return self.queries.new_empty(batch, tokens, heads, value)
        end, queries = self._cache_tokens(), widened(self.queries)
        keep = self.keep[:, None, :end, None]
        latents, rotary_keys = (
            widened(cache[:, :, :end]).where(keep, 0)
            for cache in (self.latent_cache, self.rotary_cache)
        )
        weight = decode(self.packed, find_format(self.format)).to(queries.dtype)
        to_keys, to_values = weight.view(heads, -1, latent).split((key, value), 1)
        scores = queries @ to_keys @ latents.mT
        scores += self._rotated(self.rotary_queries) @ rotary_keys.mT
        is_seen = keep.mT & keep.new_ones(tokens, end).tril(end - tokens)
        weights = (scores * self.scale).where(is_seen, -torch.inf).softmax(-1).where(is_seen, 0)
        out: Tensor = weights @ latents @ to_values.mT
        return out.transpose(1, 2).to(self.queries.dtype).contiguous()

    def prepare(self) -> Prepared:
        caches, format = (self.latent_cache, self.rotary_cache), find_format(self.format)
        if not starts_aligned(self.latent_cache):
            raise ValueError(f"latent_cache must start at a multiple of {WIDE_LOAD_BYTES} bytes")
        vectors = [strided_rows(x.transpose(1, 2)) for x in self.arguments[:4]]
        angles = [strided_rows(x) for x in (self.cos, self.sin) if x is not None]
        weight, _, wide = weight_rows(self.packed, format)
        weight = weight if wide else as_rows(self.packed, WIDE_LOAD_BYTES)
        problem = LatentProblem(
            *(format, self.queries.dtype, self.sizes, caches[0].shape[2], self.keep.shape[1]),
            tuple(rows for _, rows in (*vectors, *(angles or vectors[:2]))),
            *(weight.stride, self.scale),
            None if self.norm_weight is None else NormKind(self.norm_eps, self.norm_one_plus),
            None if self.cos is None else Rotation(self.cos.dtype, self.parts_pairs),
        )
        return problem, [
            *(x for x, _ in vectors),
            *(*caches, *present(self.length, self.keep), weight.tensor),
            *(*present(self.norm_weight), *(x for x, _ in angles)),
        ]

    def outcome(self, result: Tensor) -> Tensor:
        """The tokens' slots, and the result, which is brought to about their size."""
        slots = slice(int(self.length), int(self.length) + self.sizes.tokens)
        return in_a_row(8 * result, self.latent_cache[:, :, slots], self.rotary_cache[:, :, slots])

    @classmethod
    def example(cls, problem: LatentProblem, geometry: None) -> Self:
        """Two tokens after three splits' worth of positions, of which some are padding."""
        data, format, latent = Data(problem.dtype), problem.format, problem.sizes.latent
        heads, key, rotary, value, length = 3, 67, 24, 35, 3 * _LEAST_SHARE - 1
        packed = data.packed(format, heads * (key + value), latent)
        angles = Data(problem.rotation.dtype if problem.rotation else problem.dtype)
        cos, sin = angles.normal(2, 1, 2, rotary // 2)
        return cls(
            *(data.normal(1, heads, 2, key), data.normal(1, heads, 2, rotary)),
            *(data.normal(1, 1, 2, latent), data.normal(1, 1, 2, rotary)),
            *(data.normal(1, 1, length + 3, latent), data.normal(1, 1, length + 3, rotary)),
            torch.tensor([length], device=CPU),
            torch.arange(length + 2, device=CPU)[None] % 7 != 3,
            packed=packed,
            format=format.name,
            scale=rotary**-0.5,
            norm_weight=data.normal(latent),
            norm_eps=EXAMPLE_EPS,
            cos=cos,
            sin=sin,
            parts_pairs=bool(problem.rotation and problem.rotation.parts_pairs),
        )

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        sizes = LatentSizes(1, 1, 16, 128, 64, 512, 128)
        yield Case("latent", LatentProblem.typical(format, dtype, sizes, 4096))


latent_attention = define(LatentAttention)
