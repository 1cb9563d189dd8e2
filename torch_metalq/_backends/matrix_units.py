"""Whether prompts go through Metal 4's matmul2d on this Mac, and in which mode.

A mode must compile, get ragged shapes right, and beat simdgroup matrices. That is settled once for
each dtype, for dense layers and for experts, and kept on disk.
"""

import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from .._base import disk_cache
from .._base.settings import warn_once
from .._formats import FORMATS
from .._formats.samples import random_packed
from .._plan import (
    APPLE,
    APPLE_TENSOR,
    Matrix,
    Product,
    Profile,
    Tiled,
    metal_source,
    plan_for,
    problem_of,
)
from .metal_runtimes import MetalRuntime, machine_key
from .probes import Probe, grouped_probe, linear_probe, run_probe
from .shader import ShaderBackend

SECTION = "matrix-units"
SETTING = "TORCH_METALQ_METAL4"
WORKS = ("dense", "experts")

# That of macOS 26.2, from which MLX uses these units. A Python that was built with an older SDK is
# told a wrong macOS version, but never a wrong kernel.
_LEAST_DARWIN = (25, 2)
_FORMAT = FORMATS["q4_k"]
# Less of a gain might be noise.
_LEAST_SPEEDUP = 1.05
_TOKENS, _SIZE, _EXPERTS, _ROUNDS, _CALLS = 512, 2048, 4, 5, 4


def _darwin_version() -> tuple[int, ...]:
    release = platform.release() if sys.platform == "darwin" else ""
    return tuple(map(int, re.findall(r"\d+", release)))


def why_unavailable() -> str | None:
    setting = os.environ.get(SETTING, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, got {setting!r}")
    if setting == "0":
        return f"{SETTING} is 0"
    return None if _darwin_version() >= _LEAST_DARWIN else "it needs macOS 26.2 or later"


@dataclass(frozen=True)
class Verdict:
    # A key of APPLE_TENSOR, or None for simdgroup matrices.
    mode: str | None
    # What became of each mode.
    findings: dict[str, str]


def _tile(profile: Profile, work: str) -> Tiled:
    return (profile.tiles if work == "dense" else profile.expert_tiles)[-1]


def _probes(work: str, dtype: torch.dtype, tile: Tiled) -> list[Probe]:
    """M and N are ragged in both, and K in the second."""
    cases = ((_FORMAT, True), (FORMATS["f16"], False))
    if work == "dense":
        return [linear_probe(format, dtype, tile, wide) for format, wide in cases]
    return [grouped_probe(format, dtype, torch.int64, tile, wide) for format, wide in cases]


def _sources(work: str, dtype: torch.dtype, profile: Profile) -> list[str]:
    """Those of the kernels that are timed."""
    matrices = (Matrix(_FORMAT, _SIZE, _SIZE),)
    product = Product("linear", dtype, matrices)
    if work != "dense":
        product = Product("grouped", dtype, matrices, _EXPERTS, top_k=1)
    plan = plan_for(problem_of(product, _TOKENS), profile, _tile(profile, work))
    return [metal_source(kernel) for kernel in plan.kernels]


def _prompt(work: str, dtype: torch.dtype, backend: ShaderBackend) -> Callable[[], object]:
    cpu, generator = torch.device("cpu"), torch.Generator("cpu").manual_seed(0)
    x = torch.randn(_TOKENS, _SIZE, generator=generator, dtype=dtype, device=cpu).to("mps")
    shape = (_SIZE, _SIZE) if work == "dense" else (_EXPERTS, _SIZE, _SIZE)
    packed = random_packed(_FORMAT, shape, cpu, generator).to("mps")
    if work == "dense":
        return partial(backend.linear, x, packed, _FORMAT, None)
    ids = torch.randint(_EXPERTS, (_TOKENS, 1), generator=generator, device=cpu).to("mps")
    return partial(backend.grouped_linear, x, ids, packed, _FORMAT, None)


def _best_seconds(calls: dict[str | None, Callable[[], object]]) -> dict[str | None, float]:
    """They take turns, so that a GPU that is still waking up favours none."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(_ROUNDS):
        for mode, call in calls.items():
            torch.mps.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            torch.mps.synchronize()
            best[mode] = min(best[mode], time.perf_counter() - start)
    return best


class MatrixUnits:
    def __init__(self, runtime: MetalRuntime) -> None:
        self._runtime = runtime
        self.why_unavailable = why_unavailable()
        self.verdict = cache(self._remembered_verdict)

    def mode_for(self, work: str, dtype: torch.dtype) -> str | None:
        return None if self.why_unavailable else self.verdict(work, dtype).mode

    def _backend(self, mode: str | None, work: str) -> ShaderBackend:
        profile = APPLE_TENSOR[mode] if mode else APPLE
        return ShaderBackend("metal", self._runtime, profile, _tile(profile, work))

    def _remembered_verdict(self, work: str, dtype: torch.dtype) -> Verdict:
        sources = [_sources(work, dtype, profile) for profile in APPLE_TENSOR.values()]
        key = repr((machine_key(self._runtime), sources))
        if (stored := disk_cache.load(SECTION, key)) is not None:
            return Verdict(*json.loads(stored))
        verdict = self._judge(work, dtype)
        disk_cache.store(SECTION, key, json.dumps([verdict.mode, verdict.findings]).encode())
        return verdict

    def _fault(self, mode: str, work: str, dtype: torch.dtype) -> str | None:
        for probe in _probes(work, dtype, _tile(APPLE_TENSOR[mode], work)):
            try:
                outcome = run_probe(probe, self._backend(mode, work), torch.device("mps"))
            except RuntimeError as error:
                return str(error)
            if not outcome.passed:
                warn_once(
                    f"torch-metalq leaves out its {mode} Metal 4 kernels, which gave {outcome}. "
                    "Results are unaffected. Please report this, with `torch-metalq doctor`."
                )
                return f"failed its self-test: {outcome}"
        return None

    def _judge(self, work: str, dtype: torch.dtype) -> Verdict:
        faults = {mode: self._fault(mode, work, dtype) for mode in APPLE_TENSOR}
        findings = {mode: fault for mode, fault in faults.items() if fault}
        sound = [mode for mode in faults if mode not in findings]
        if not sound:
            return Verdict(None, findings)
        calls = {mode: _prompt(work, dtype, self._backend(mode, work)) for mode in (None, *sound)}
        try:
            seconds = _best_seconds(calls)
        except RuntimeError as error:
            return Verdict(None, findings | dict.fromkeys(sound, f"could not be timed: {error}"))
        speedups = {mode: seconds[None] / seconds[mode] for mode in sound}
        findings |= {
            mode: f"right, at {x:.2f}x the speed of simdgroup matrices"
            for mode, x in speedups.items()
        }
        best = max(sound, key=speedups.__getitem__)
        return Verdict(best if speedups[best] >= _LEAST_SPEEDUP else None, findings)
