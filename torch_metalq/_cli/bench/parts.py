"""What `bench all` measures on each kind of device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..._bench import MoeShape, bench_linear, bench_moe, read_rate
from ..._bench.kv import KvShape, bench_attention, bench_read
from ..._formats import FORMATS
from . import kv, moe
from .shared import measuring

_Shape = tuple[int, int]


@dataclass(frozen=True)
class Sizes:
    shapes: Sequence[_Shape]
    tokens: Sequence[int]
    # Timed at every token count.
    main_formats: Sequence[str]
    # Timed at one token.
    formats: Sequence[str]
    # Big enough that a launch's fixed cost vanishes.
    large_shape: _Shape | None
    moe: MoeShape
    moe_tokens: Sequence[int]
    kv_tokens: Sequence[int]


GPU = Sizes(
    shapes=[(14336, 4096), (4096, 14336)],
    tokens=[1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048],
    main_formats=["q4_0", "q4_k"],
    formats=list(FORMATS),
    large_shape=(28672, 8192),
    moe=moe.DEFAULT_SHAPE,
    moe_tokens=[1, 64, 512, 2048],
    kv_tokens=kv.GPU_TOKENS,
)
CPU = replace(
    GPU,
    shapes=GPU.shapes[:1],
    tokens=[1, 2, 4, 8, 16, 64],
    large_shape=None,
    moe_tokens=[1, 64],
    kv_tokens=kv.CPU_TOKENS,
)
QUICK = Sizes(
    shapes=[(4096, 4096)],
    tokens=[1, 4, 16],
    main_formats=["q4_0"],
    formats=["q4_0", "q4_k", "q6_k", "q8_0", "bf16"],
    large_shape=None,
    moe=MoeShape(32, 1024, 512, 8),
    moe_tokens=[1, 16],
    kv_tokens=[4096],
)


class Measured(NamedTuple):
    results: Sequence[Any]
    # Of contenders that have no result, where others do.
    failures: Sequence[Exception] = ()


class Part(NamedTuple):
    # Decides the table and the picture that it goes into.
    kind: str
    title: str
    measure: Callable[[], Measured]


@dataclass(frozen=True)
class _ReadRate:
    gb_per_s: float


def kernel_parts(device: torch.device, quick: bool, rotated: int) -> Iterator[Part]:
    is_cpu = device.type == "cpu"
    sizes = QUICK if quick else CPU if is_cpu else GPU
    dtypes = [torch.float32] if is_cpu else [torch.float16, torch.bfloat16][: 1 if quick else 2]
    rate = cache(partial(read_rate, device, 2 * rotated))

    def part(kind: str, title: str, bench: Callable[[], Sequence[Any]]) -> Part:
        def measure() -> Measured:
            with measuring(device):
                return Measured(bench())

        return Part(kind, title, measure)

    def linear(
        kind: str, what: str, shape: _Shape, tokens: Sequence[int], formats: Sequence[str]
    ) -> Part:
        return part(
            kind,
            f"Linear {shape[0]}x{shape[1]}, {what}",
            lambda: bench_linear(shape, tokens, formats, dtypes, device, rotated, rate()),
        )

    def attention(shape: KvShape) -> list[Any]:
        timed = partial(bench_attention, shape, dtype=dtypes[0], device=device)
        return [
            result
            for tokens in sizes.kv_tokens
            for result in timed(tokens, rotated_bytes=rotated, read_rate=rate())
        ]

    yield part("read_rate", "Read rate", lambda: [_ReadRate(rate() / 1e9)])
    for shape in sizes.shapes:
        yield linear("tokens", "by token count", shape, sizes.tokens, sizes.main_formats)
    for shape in sizes.shapes:
        yield linear("formats", "one token by format", shape, [1], sizes.formats)
    if sizes.large_shape:
        yield linear("large", "one token", sizes.large_shape, [1], sizes.main_formats[:1])
    yield part(
        "moe",
        f"Experts: {moe.describe(sizes.moe)}",
        lambda: bench_moe(sizes.moe, sizes.moe_tokens, ["q4_k"], dtypes, device, rotated),
    )
    heads = kv.DEFAULT_SHAPE
    yield part(
        "kv_read",
        "Reading the key-value cache",
        lambda: bench_read(heads.head_dim, device, 2 * rotated, rate()),
    )
    yield part("kv_attention", kv.describe(heads, dtypes[0]), partial(attention, heads))
