"""The quantized key-value cache: its layout, and the private operators that write and read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .._formats.kv_tables import LEVELS, check_head_size, gaussian_centroids, hadamard_rotation
from .._plan.launch import LANES, METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up
from .._plan.operands import StridedRows, dense, present, strided_rows
from .._plan.problem import Problem
from .._plan.profiles import Geometry, Profile
from .checks import check_float_dtype, check_layout
from .examples import CPU, Data
from .operator import Case, Operator, Prepared, define, in_a_row, widened

# The rows that kv_read.metal adds up at a time.
READ_BLOCK = 2048
# Bounds the scores, and the decoded keys, that a reference holds at once.
CHUNK_VALUES = 1 << 23
EXAMPLE_CAPACITY = 300
GROUP_VECTORS = 4
_CODES = {4: "NibbleCodes", 8: "ByteCodes"}
_READ_SIMDGROUPS = 8


class PackedCache(NamedTuple):
    """A layer's keys and values. Position p is in slot `p % capacity`.

    A vector is `scale * levels @ rotation[1]`, and a key is then `/ key_gain + key_mean`. A byte's
    level is `code - 128`. A nibble's is its centroid, and the low one comes first.
    """

    # uint8 [batch, heads, capacity, D or D / 2].
    key_codes: Tensor
    value_codes: Tensor
    # float32 [batch, heads, capacity, 2]: the key's, which is -1 for padding, and the value's.
    scales: Tensor
    # int64 [1]: how many positions have been appended.
    length: Tensor
    # float32, as is all that follows. [2, D, D], from `hadamard_rotation`, as a GPU assumes.
    rotation: Tensor
    # [16], or [16, D].
    centroids: Tensor
    # [batch, heads, D].
    key_mean: Tensor
    key_gain: Tensor


FIELDS = len(PackedCache._fields)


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


TYPICAL_LAYOUT = CacheLayout(8, 4096, 128, key_bits=8, value_bits=4, per_coordinate=False)


def rotating(family: str, *arguments: str | int) -> Kernel:
    """A kernel in which each simdgroup rotates one vector."""
    return Kernel(family, (*arguments, GROUP_VECTORS), GROUP_VECTORS * LANES)


@dataclass(frozen=True)
class AppendProblem(Problem):
    """The operands are the cache's fields, the keys, the values, and which tokens to keep."""

    cache: CacheLayout
    dtype: torch.dtype
    keys: StridedRows
    values: StridedRows
    has_keep: bool

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        keys, values, keep = range(FIELDS, FIELDS + 3)
        # Every buffer must be bound, so the keys stand in for a missing mask.
        keep, new_length = (keep, keep + 1) if self.has_keep else (keys, keep)
        launch = Launch(
            rotating("kv_append", METAL_TYPES[self.dtype], *self.cache.arguments),
            divide_up(2 * self.keys.rows, GROUP_VECTORS),
            (*range(FIELDS), keys, values, keep, new_length),
            (
                *self.keys.params,
                *self.values.params,
                self.cache.capacity,
                int(self.has_keep),
            ),
        )
        return Plan((Allocation((1,), torch.int64),), (launch,))


@dataclass(frozen=True)
class ReadProblem(Problem):
    """The operands are the rows, and the table if they are nibbles."""

    rows: int
    size: int
    has_table: bool

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        blocks, codes = divide_up(self.rows, READ_BLOCK), "Nibbles" if self.has_table else "Halves"
        arguments = (codes, self.size, _READ_SIMDGROUPS, READ_BLOCK)
        kernel = Kernel("kv_read", arguments, _READ_SIMDGROUPS * LANES)
        operands = (0, 1, 2) if self.has_table else (0, 0, 1)
        launches = (Launch(kernel, blocks, operands, (self.rows,)),) if blocks else ()
        return Plan((Allocation((blocks, self.size), torch.float32),), launches)


def levels_of(codes: Tensor, centroids: Tensor, size: int) -> Tensor:
    if codes.shape[-1] == size:
        return codes.to(centroids.dtype) - 128
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()
    table = centroids.view(len(centroids), -1).expand(-1, size)
    return table[nibbles, torch.arange(size, device=codes.device)]


def _encode(rotated: Tensor, centroids: Tensor, code_bytes: int) -> tuple[Tensor, Tensor]:
    """Codes, and the scales at which their levels have each vector's own norm."""
    size, tiny = rotated.shape[-1], torch.finfo(torch.float32).tiny
    largest = rotated.abs().amax(-1, keepdim=True)
    unit = rotated / largest.clamp_min(tiny)
    norm = unit.norm(dim=-1, keepdim=True)
    if code_bytes == size:
        codes = ((127 * unit).round().nan_to_num() + 128).byte()
    else:
        standard = unit * (size**0.5 / norm.clamp_min(tiny))
        nibbles = (standard[..., None] - centroids.view(len(centroids), -1).T).abs().argmin(-1)
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
    level_norm = levels_of(codes, centroids, size).norm(dim=-1, keepdim=True)
    return codes, largest * (norm / level_norm.clamp_min(tiny))


def _example_table(data: Data, size: int) -> Tensor:
    return gaussian_centroids()[:, None] * (1 + data.normal(size).tanh() / 4)


def example_cache(layout: CacheLayout, length: int) -> PackedCache:
    data, size, slots = Data(), layout.size, (1, 2, EXAMPLE_CAPACITY)
    return PackedCache(
        torch.zeros(*slots, size * layout.key_bits // 8, dtype=torch.uint8, device=CPU),
        torch.zeros(*slots, size * layout.value_bits // 8, dtype=torch.uint8, device=CPU),
        torch.zeros(*slots, 2, dtype=torch.float32, device=CPU),
        torch.tensor([length], device=CPU),
        hadamard_rotation(size),
        _example_table(data, size) if layout.per_coordinate else gaussian_centroids(),
        data.normal(1, 2, size),
        1 + data.normal(1, 2, size).tanh() / 2,
    )


@dataclass(eq=False)
class CacheOperator(Operator):
    """One that takes the fields of a `PackedCache` first."""

    key_codes: Tensor
    value_codes: Tensor
    scales: Tensor
    length: Tensor
    rotation: Tensor
    centroids: Tensor
    key_mean: Tensor
    key_gain: Tensor

    @property
    def cache(self) -> PackedCache:
        return PackedCache(*self.arguments[:FIELDS])

    @property
    def layout(self) -> CacheLayout:
        _, heads, capacity, _ = self.scales.shape
        size = self.rotation.shape[-1]
        key_bits, value_bits = (8 * codes.shape[-1] // size for codes in self.cache[:2])
        return CacheLayout(heads, capacity, size, key_bits, value_bits, self.centroids.dim() == 2)

    def expect(self, tensor: Tensor, what: str, dtype: torch.dtype, *shapes: Sequence[int]) -> None:
        if tensor.device != self.scales.device:
            raise ValueError(
                f"{what} is on {tensor.device}, but the cache is on {self.scales.device}"
            )
        check_layout(tensor, what, dtype, *shapes)

    def check_cache(self, vectors: Tensor, what: str) -> None:
        check_float_dtype(vectors.dtype, what)
        if vectors.dim() != 4 or self.scales.dim() != 4 or 0 in self.scales.shape[1:]:
            raise ValueError(
                f"{what} must have shape [batch, heads, tokens, D] and the scales [batch, heads, "
                f"capacity, 2], got {list(vectors.shape)} and {list(self.scales.shape)}"
            )
        size, slots = vectors.shape[-1], self.scales.shape[:3]
        check_head_size(size)
        codes, floats = (torch.uint8, (*slots, size), (*slots, size // 2)), torch.float32
        layouts: list[Any] = [
            *(codes, codes, (floats, (*slots, 2)), (torch.int64, (1,))),
            *((floats, (2, size, size)), (floats, (LEVELS,), (LEVELS, size))),
            *[(floats, (*slots[:2], size))] * 2,
        ]
        for name, tensor, layout in zip(PackedCache._fields, self.cache, layouts, strict=True):
            self.expect(tensor, name, *layout)
            if not tensor.is_contiguous():
                raise ValueError(f"{name} must be contiguous")


@dataclass(eq=False)
class KvAppend(CacheOperator):
    """Encodes `[batch, heads, tokens, D]` from position `length` on, and returns the new length.

    A token that `keep` leaves out is padding, to which nothing attends.
    """

    name, writes = "_kv_append", ("key_codes", "value_codes", "scales")

    keys: Tensor
    values: Tensor
    keep: Tensor | None

    def check(self) -> Allocation:
        keys = self.keys
        self.check_cache(keys, "keys")
        batch, heads, capacity, _ = self.scales.shape
        for name, vectors in (("keys", keys), ("values", self.values)):
            self.expect(vectors, name, keys.dtype, (batch, heads, *keys.shape[2:]))
        if keys.shape[2] > capacity:
            raise ValueError(f"{keys.shape[2]} tokens do not fit a cache of {capacity}")
        if self.keep is not None:
            self.expect(self.keep, "keep", torch.bool, (batch, keys.shape[2]))
        return Allocation((1,), torch.int64)

    def reference(self) -> Tensor:
        keys, values, keep, cache = self.keys, self.values, self.keep, self.cache
        batch, heads, tokens, size = keys.shape
        slots = (cache.length + torch.arange(tokens, device=keys.device)) % cache.scales.shape[2]
        step = max(1, CHUNK_VALUES // max(1, 16 * batch * heads * size))
        for first in range(0, tokens, step):
            part = slice(first, first + step)
            centred = (keys[:, :, part] - cache.key_mean[:, :, None]) * cache.key_gain[:, :, None]
            scales = []
            for vectors, stored in (
                (centred, cache.key_codes),
                (values[:, :, part], cache.value_codes),
            ):
                rotated = widened(vectors) @ cache.rotation[0]
                stored[:, :, slots[part]], scale = _encode(
                    rotated, cache.centroids, stored.shape[-1]
                )
                scales.append(scale)
            both = torch.cat(scales, dim=-1)
            if keep is not None:
                both = both.where(keep[:, None, part, None], both.new_tensor([-1.0, 0.0]))
            cache.scales[:, :, slots[part]] = both
        return cache.length + tokens

    def prepare(self) -> Prepared:
        if self.keys.numel() == 0:
            return self.length + self.keys.shape[2]
        (keys, key_rows), (values, value_rows) = strided_rows(self.keys), strided_rows(self.values)
        problem = AppendProblem(
            self.layout, keys.dtype, key_rows, value_rows, self.keep is not None
        )
        return problem, [*self.cache, keys, values, *present(self.keep)]

    def outcome(self, result: Tensor) -> Tensor:
        """Each vector's scaled levels, which are padding, and how far the length has grown."""
        size = self.rotation.shape[-1]
        # Padding's codes are of no account.
        scales, is_padding = self.scales.clamp_min(0), self.scales[..., 0] < 0
        vectors = [
            levels_of(codes, self.centroids, size) * scales[..., i, None]
            for i, codes in enumerate(self.cache[:2])
        ]
        return in_a_row(*vectors, is_padding, result - self.length)

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        """A coordinate that lies between two levels may go to either."""
        return 2e-2

    @classmethod
    def example(cls, problem: AppendProblem, geometry: None) -> Self:
        keys, values = Data(problem.dtype).normal(2, 1, 2, 5, problem.cache.size)
        keep = torch.arange(5, device=CPU)[None] != 1
        return cls(*example_cache(problem.cache, EXAMPLE_CAPACITY - 2), keys, values, keep)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        heads = StridedRows.adjacent(TYPICAL_LAYOUT.key_heads, TYPICAL_LAYOUT.size)
        yield Case("cache append", AppendProblem(TYPICAL_LAYOUT, dtype, heads, heads, False))


@dataclass(eq=False)
class KvRead(Operator):
    """For `bench kv`: float32 column sums for each READ_BLOCK rows.

    The rows are of float16, or of nibbles with a `[16, D]` table.
    """

    name, in_doctor = "_kv_read", False

    rows: Tensor
    centroids: Tensor | None

    @property
    def size(self) -> int:
        return self.rows.shape[1] * (1 if self.centroids is None else 2)

    def check(self) -> Allocation:
        rows, centroids = self.rows, self.centroids
        if rows.dim() != 2:
            raise ValueError(f"rows must have two dimensions, got {list(rows.shape)}")
        check_head_size(self.size)
        check_layout(rows, "rows", torch.float16 if centroids is None else torch.uint8, rows.shape)
        if centroids is not None:
            if centroids.device != rows.device:
                raise ValueError(f"centroids is on {centroids.device}, but rows on {rows.device}")
            check_layout(centroids, "centroids", torch.float32, (LEVELS, self.size))
        blocks = (rows.shape[0] + READ_BLOCK - 1) // READ_BLOCK
        return Allocation((blocks, self.size), torch.float32)

    def reference(self) -> Tensor:
        rows, table = self.rows, self.centroids
        sums = rows.new_empty(divide_up(len(rows), READ_BLOCK), self.size, dtype=torch.float32)
        for total, part in zip(sums, rows.split(READ_BLOCK), strict=False):
            values = widened(part) if table is None else levels_of(part, table, self.size)
            total.copy_(values.sum(0))
        return sums

    def prepare(self) -> Prepared:
        problem = ReadProblem(len(self.rows), self.size, self.centroids is not None)
        return problem, [dense(self.rows, wide=True), *present(self.centroids)]

    @classmethod
    def example(cls, problem: ReadProblem, geometry: None) -> Self:
        data = Data()
        rows = data.normal(READ_BLOCK + 3, problem.size).half()
        if not problem.has_table:
            return cls(rows, None)
        nibbles = (64 * rows[:, ::2]).int().remainder(256).byte()
        return cls(nibbles, _example_table(data, problem.size))

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        yield Case("cache read", ReadProblem(READ_BLOCK, TYPICAL_LAYOUT.size, True))


kv_append = define(KvAppend)
kv_read = define(KvRead)
