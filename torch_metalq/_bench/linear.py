"""Our `linear` beside torch's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from .. import _ops
from .._formats import FORMATS
from .._formats.samples import random_packed
from .timing import seconds_per_call

BASELINE = "torch bf16"
_INT4 = "torch int4"
_INT4_GROUP = 32
# Bounds a round's length, and the size of its graph, when the matrix is tiny.
_MOST_COPIES = 4096


@dataclass(frozen=True)
class LinearResult:
    rows: int
    width: int
    tokens: int
    kernel: str
    dtype: str
    microseconds: float
    # Of the weight's bytes alone.
    gb_per_s: float
    share_of_read_rate: float
    speedup_over_bf16: float


@dataclass(frozen=True)
class _Contender:
    name: str
    dtype: torch.dtype
    weight: tuple[torch.Tensor, ...]
    multiply: Callable[..., torch.Tensor]


def _int4(rows: int, width: int, device: torch.device) -> _Contender:
    scales = 0.01 * torch.randn(width // _INT4_GROUP, rows, 2, device=device, dtype=torch.bfloat16)
    if device.type == "cpu":
        codes = torch.randint(16, (rows, width), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    else:
        codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8, device=device)
        packed = torch._convert_weight_to_int4pack(codes, 8)
        multiply = torch._weight_int4pack_mm
    return _Contender(
        _INT4, torch.bfloat16, (packed, scales), lambda x, w, s: multiply(x, w, _INT4_GROUP, s)
    )


def int4_takes(rows: int, width: int) -> bool:
    """Whether torch's int4 op accepts this shape on every device."""
    return rows % 16 == 0 and width % 128 == 0


def _contenders(
    rows: int,
    width: int,
    formats: Sequence[str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> Iterator[_Contender]:
    weight = 0.02 * torch.randn(rows, width, device=device, dtype=torch.bfloat16)
    yield _Contender(BASELINE, torch.bfloat16, (weight,), F.linear)
    if device.type == "cpu":
        yield _Contender("torch float32", torch.float32, (weight.float(),), F.linear)
    if int4_takes(rows, width):
        yield _int4(rows, width, device)
    for format in formats:
        multiply = partial(_ops.linear, format=format)
        packed = random_packed(FORMATS[format], (rows, width), device)
        for dtype in dtypes:
            yield _Contender(f"metalq {format}", dtype, (packed,), multiply)


def bench_linear(
    shape: tuple[int, int],
    token_counts: Sequence[int],
    formats: Sequence[str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    rotated_bytes: int,
    read_rate: float,
) -> list[LinearResult]:
    """Each contender cycles through `rotated_bytes` of copies of its weight."""
    rows, width = shape
    results = []
    baseline: dict[int, float] = {}
    for contender in _contenders(rows, width, formats, dtypes, device):
        size = sum(part.nbytes for part in contender.weight)
        count = min(_MOST_COPIES, rotated_bytes // size + 1)
        copies = [[part.clone() for part in contender.weight] for _ in range(count)]
        for tokens in token_counts:
            x = torch.randn(tokens, width, device=device, dtype=contender.dtype)
            calls = [partial(contender.multiply, x, *copy) for copy in copies]
            seconds = seconds_per_call(calls, device)
            results.append(
                LinearResult(
                    rows=rows,
                    width=width,
                    tokens=tokens,
                    kernel=contender.name,
                    dtype=str(contender.dtype).removeprefix("torch."),
                    microseconds=seconds * 1e6,
                    gb_per_s=size / seconds / 1e9,
                    share_of_read_rate=size / seconds / read_rate,
                    speedup_over_bf16=baseline.setdefault(tokens, seconds) / seconds,
                )
            )
    return sorted(results, key=lambda result: result.tokens)
