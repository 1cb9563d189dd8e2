"""The packed key-value cache: how fast its codes are read, and attention beside torch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _ops
from .._backends import PackedCache
from .._formats.kv_tables import check_head_size, gaussian_centroids, hadamard_rotation
from .._plan import READ_BLOCK
from .timing import seconds_per_call

# The least share of the sequential rate at which a gather is worth having.
GATE = 0.5
# Bounds a round's length, and the size of its graph, when the cache is tiny.
_MOST_COPIES = 1024


@dataclass(frozen=True)
class KvShape:
    heads: int
    kv_heads: int
    head_dim: int
    key_bits: int
    value_bits: int

    def __post_init__(self) -> None:
        check_head_size(self.head_dim)
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key heads")


@dataclass(frozen=True)
class ReadResult:
    kernel: str
    values_per_s: float
    gb_per_s: float
    share_of_read_rate: float


@dataclass(frozen=True)
class AttentionResult:
    tokens: int
    kernel: str
    dtype: str
    cache_bytes: int
    microseconds: float
    gb_per_s: float
    share_of_read_rate: float
    # Over the quicker of torch's two.
    speedup_over_sdpa: float


def bench_read(
    head_dim: int, device: torch.device, size: int, read_rate: float
) -> tuple[ReadResult, ReadResult]:
    """The sequential read and the gather, each of `size` bytes."""

    def timed(kernel: str, block: Tensor, table: Tensor | None) -> ReadResult:
        rows = block.to(device).repeat(size // block.nbytes + 1, 1)
        seconds = seconds_per_call([partial(_ops.kv_read, rows, table)], device)
        rate = rows.nbytes / seconds
        return ReadResult(kernel, len(rows) * head_dim / seconds, rate / 1e9, rate / read_rate)

    nibbles = torch.randint(256, (READ_BLOCK, head_dim // 2), dtype=torch.uint8)
    table = gaussian_centroids()[:, None] * (0.5 + torch.rand(head_dim))
    return (
        timed("float16 in order", torch.randn(READ_BLOCK, head_dim).half(), None),
        timed(f"nibbles, [16, {head_dim}] table", nibbles, table.to(device)),
    )


def random_cache(shape: KvShape, tokens: int, device: torch.device) -> PackedCache:
    """A full cache of random codes, at scales that make keys and values about unit normal."""
    slots, size = (1, shape.kv_heads, tokens), shape.head_dim
    widths = (shape.key_bits, shape.value_bits)
    keys, values = (
        torch.randint(256, (*slots, size * bits // 8), dtype=torch.uint8, device=device)
        for bits in widths
    )
    steps = torch.tensor([1 / 74 if bits == 8 else 2 / 3 for bits in widths], device=device)
    return PackedCache(
        key_codes=keys,
        value_codes=values,
        scales=steps * (0.5 + torch.rand(*slots, 2, device=device)),
        length=torch.tensor([tokens], device=device),
        rotation=hadamard_rotation(size).to(device),
        centroids=gaussian_centroids().to(device),
        key_mean=torch.zeros(1, shape.kv_heads, size, device=device),
        key_gain=torch.ones(1, shape.kv_heads, size, device=device),
    )


def grouped_sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)


def folded_sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A group's heads stand in for tokens, so that they share each read."""
    folded = queries.view(*keys.shape[:2], -1, keys.shape[-1])
    return F.scaled_dot_product_attention(folded, keys, values)


def _time_rotated(
    attend: Callable[..., Tensor], stored: Sequence[Tensor], rotated_bytes: int
) -> tuple[int, float]:
    """The bytes of `stored`, and the seconds that attending to a copy of it takes."""
    size = sum(part.nbytes for part in stored)
    spares = min(_MOST_COPIES, rotated_bytes // size)
    copies = [stored, *([part.clone() for part in stored] for _ in range(spares))]
    return size, seconds_per_call([partial(attend, *copy) for copy in copies], stored[0].device)


def bench_attention(
    shape: KvShape,
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    rotated_bytes: int,
    read_rate: float,
) -> list[AttentionResult]:
    """One decoding step. Each contender cycles through `rotated_bytes` of copies of its cache."""
    if tokens == 0:
        return []
    size = shape.head_dim
    queries = torch.randn(1, shape.heads, 1, size, device=device, dtype=dtype)
    floats = torch.randn(2, 1, shape.kv_heads, tokens, size, device=device, dtype=dtype).unbind()
    timings = {
        name: _time_rotated(partial(sdpa, queries), floats, rotated_bytes)
        for name, sdpa in (("SDPA enable_gqa", grouped_sdpa), ("SDPA folded", folded_sdpa))
    }
    best_sdpa = min(seconds for _, seconds in timings.values())

    cache = random_cache(shape, tokens, device)
    others = (*cache[3:], queries, None, size**-0.5, 0, 0.0)
    timings[f"metalq {shape.key_bits},{shape.value_bits}"] = _time_rotated(
        lambda *stored: _ops.kv_attention(*stored, *others), cache[:3], rotated_bytes
    )
    return [
        AttentionResult(
            tokens=tokens,
            kernel=name,
            dtype=str(dtype).removeprefix("torch."),
            cache_bytes=cache_bytes,
            microseconds=seconds * 1e6,
            gb_per_s=cache_bytes / seconds / 1e9,
            share_of_read_rate=cache_bytes / seconds / read_rate,
            speedup_over_sdpa=best_sdpa / seconds,
        )
        for name, (cache_bytes, seconds) in timings.items()
    ]
