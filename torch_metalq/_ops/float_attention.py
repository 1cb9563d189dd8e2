"""Attention over a float cache, with norms, rotation and the write folded in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import RUN_VALUES, Allocation
from .._plan.operands import WIDE_LOAD_BYTES, present, starts_aligned, strided_rows
from .._plan.profiles import Profile
from .attention import Scoring
from .checks import check_float_dtype, check_layout
from .examples import CPU, Data
from .float_attention_problem import (
    OPTIONAL_OPERANDS,
    FloatAttentionProblem,
    Heads,
    usable_positions,
)
from .norm import DEFAULT_EPS, EXAMPLE_EPS, NormKind, RmsNorm
from .operator import Case, Operator, Prepared, define, in_a_row, widened
from .rotary import Rotary

_LARGEST_HEAD = 512
# The shader counts positions, strides and the values of one head of the cache in 32 bits.
_LARGEST_COUNT = 2**31 - 1


def serves_heads(size: int) -> bool:
    """Whether keys or values may have heads of this size."""
    return 0 < size <= _LARGEST_HEAD and size % RUN_VALUES == 0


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
        if length < 0 or end > usable_positions(capacity, positions, window, tokens):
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
        if not all(map(starts_aligned, caches)):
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
            and all(map(starts_aligned, (queries, *token, *rest)))
        )
        problem = FloatAttentionProblem(
            queries.dtype,
            Heads(batch, key_heads, heads // key_heads, size, value_size),
            capacity,
            self.keep.shape[1],
            Scoring(self.scale, self._ring_window, self.softcap),
            tuple(name for name in OPTIONAL_OPERANDS if getattr(self, name) is not None),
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
        return in_a_row(result, self.key_cache[:, :, slots], self.value_cache[:, :, slots])

    @classmethod
    def example(cls, problem: FloatAttentionProblem, geometry: None) -> Self:
        """The ring has wrapped round, and the window and padding hide some of it."""
        data, (_, _, _, size, value_size) = Data(problem.dtype), problem.heads
        group, tokens, window = problem.example_sizes()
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
