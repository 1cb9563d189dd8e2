"""`bench all`: what it measures on each kind of device, part by part, into one report."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._base.text import note
from .._device import device_for
from .._formats import FORMATS
from .kernels import KvShape, MoeShape, Setup, bench_attention, bench_linear, bench_moe, bench_read
from .model import Contest
from .report import DONE, FAILED, INTERRUPTED, NOT_RUN, Report, write_report
from .tables import Row
from .timing import measuring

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
    moe=MoeShape(),
    moe_tokens=[1, 64, 512, 2048],
    kv_tokens=[1024, 4096, 8192, 32768, 131072],
)
CPU = replace(
    GPU,
    shapes=GPU.shapes[:1],
    tokens=[1, 2, 4, 8, 16, 64],
    large_shape=None,
    moe_tokens=[1, 64],
    kv_tokens=[1024, 8192, 32768],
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


def sizes_for(device: torch.device) -> Sizes:
    return GPU if device_for(device).is_gpu else CPU


class Part(NamedTuple):
    # Decides the table and the picture that it goes into.
    kind: str
    title: str
    measure: Callable[[], list[Row]]
    # Once it has run: the errors of contenders that have no result, where others do.
    failures: Sequence[Exception] = ()


def _kernel_parts(setup: Setup, sizes: Sizes) -> Iterator[Part]:
    def linear(kind: str, what: str, shape: _Shape, *cases: Sequence[Any]) -> Part:
        title = f"Linear {shape[0]}x{shape[1]}, {what}"
        return Part(kind, title, partial(bench_linear, setup, shape, *cases))

    yield Part("read_rate", "Read rate", lambda: [{"gb_per_s": setup.read_rate / 1e9}])
    for shape in sizes.shapes:
        yield linear("tokens", "by token count", shape, sizes.tokens, sizes.main_formats)
    for shape in sizes.shapes:
        yield linear("formats", "one token by format", shape, [1], sizes.formats)
    if sizes.large_shape:
        yield linear("large", "one token", sizes.large_shape, [1], sizes.main_formats[:1])
    experts = partial(bench_moe, setup, sizes.moe, sizes.moe_tokens, ["q4_k"])
    yield Part("moe", f"Experts: {sizes.moe.describe()}", experts)
    kv = KvShape()
    yield Part("kv_read", "Reading the key-value cache", partial(bench_read, setup, kv.head_dim))
    yield Part(
        "kv_attention",
        kv.describe(setup.dtypes[0]),
        lambda: [row for tokens in sizes.kv_tokens for row in bench_attention(setup, kv, tokens)],
    )


def parts_for(device: torch.device, quick: bool, rotated: int, model: Contest | None) -> list[Part]:
    is_gpu = device_for(device).is_gpu
    dtypes = [torch.float16, torch.bfloat16][: 1 if quick else 2] if is_gpu else [torch.float32]
    sizes = QUICK if quick else sizes_for(device)
    parts = [
        part._replace(measure=measuring(device)(part.measure))
        for part in _kernel_parts(Setup(device, dtypes, rotated), sizes)
    ]
    if model:
        # So that a mistyped name shows now, and not after the other parts.
        model.subject.outline()
        parts.append(Part("model", f"Model: {model.describe()}", model.run, model.failures))
    return parts


def _measure(part: Part, entry: Row) -> None:
    """Fills in the part's entry."""
    start = time.perf_counter()
    try:
        entry["results"], failures = part.measure(), part.failures
    except KeyboardInterrupt:
        entry["status"] = INTERRUPTED
        raise
    except Exception as error:
        # Its frames would keep the part's tensors alive.
        failures = [error.with_traceback(None)]
    entry.update(
        status=FAILED if failures else DONE,
        errors=[f"{type(error).__name__}: {error}" for error in failures],
        seconds=round(time.perf_counter() - start, 1),
    )


def measure_parts(parts: list[Part], device: torch.device, report: Report, folder: Path) -> None:
    """Adds each to the report. One that fails costs only its own figures."""
    report["parts"] = entries = [
        {"kind": p.kind, "title": p.title, "status": NOT_RUN, "errors": [], "results": []}
        for p in parts
    ]
    for number, (part, entry) in enumerate(zip(parts, entries, strict=True), start=1):
        # Before each part, since the process may be killed in it.
        write_report(report, folder, {})
        note(f"[{number}/{len(parts)}] {part.title}")
        _measure(part, entry)
        note("; ".join([f"      {entry['status']} in {entry['seconds']} s", *entry["errors"]]))
        # After a fault in a kernel this fails too, and the next part will say why.
        with suppress(RuntimeError):
            device_for(device).release()
    if failed := "; ".join(str(e["title"]) for e in entries if e["status"] == FAILED):
        raise RuntimeError(f"the report lacks figures, because these failed: {failed}")
