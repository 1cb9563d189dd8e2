"""Whether prompts go through Metal 4's matmul2d on this Mac, and in which mode.

A mode must compile, get ragged shapes right, and beat simdgroup matrices. That is settled once for
each dtype, for dense layers and for experts, and kept on disk.
"""

import json
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product as every
from typing import Any

import torch

from .._base import disk_cache
from .._base.settings import switch, warn_once
from .._base.text import dtype_name
from .._formats import FORMATS, Format
from .._ops.dense import Linear
from .._ops.examples import CPU, Data
from .._ops.grouped import GroupedLinear
from .._ops.operator import Operator, problem_of
from .._plan.launch import Plan
from .._plan.problem import Matrix, Product, ProductProblem, plan_for
from .._plan.profiles import APPLE, APPLE_TENSOR, Profile, Tiled
from .._plan.source import metal_source
from .apple_gpus import FIRST_WITH_MATRIX_UNITS, is_at_least
from .backends import ShaderBackend, try_example
from .device import GPU_FAILURES, Device, Run
from .metal_runtimes import MetalRuntime, machine_key
from .runtime import Compiler

SECTION = "matrix-units"
_WORKS: dict[str, type[Operator]] = {"dense": Linear, "experts": GroupedLinear}

# That of macOS 26.2, from which MLX uses these units. A Python that was built with an older SDK is
# told a wrong macOS version, but never a wrong kernel.
_LEAST_DARWIN = (25, 2)
_SETTING = "TORCH_METALQ_METAL4"
_FORMAT = FORMATS["q4_k"]
# Less of a gain might be noise.
_LEAST_SPEEDUP = 1.05
_TOKENS, _SIZE, _EXPERTS, _ROUNDS, _CALLS = 512, 2048, 4, 5, 4
_WRONG = "failed its self-test"


def _darwin_version() -> tuple[int, ...]:
    release = platform.release() if sys.platform == "darwin" else ""
    return tuple(map(int, re.findall(r"\d+", release)))


def why_unavailable(chip: str) -> str | None:
    if not switch(_SETTING, default=True):
        return f"{_SETTING} is 0"
    if _darwin_version() < _LEAST_DARWIN:
        return "it needs macOS 26.2 or later"
    if not switch(_SETTING, default=is_at_least(chip, FIRST_WITH_MATRIX_UNITS)):
        return f"it gains nothing before the M5, and this is {chip} ({_SETTING}=1 tries it anyway)"
    return None


@dataclass(frozen=True)
class Verdict:
    # A key of APPLE_TENSOR, or None for simdgroup matrices.
    mode: str | None
    # What became of each mode.
    findings: dict[str, str]


def _tile(mode: str | None, work: str) -> Tiled:
    profile = APPLE_TENSOR[mode] if mode else APPLE
    return (profile.tiles if work == "dense" else profile.expert_tiles)[-1]


def _problem(work: str, dtype: torch.dtype, format: Format = _FORMAT) -> ProductProblem:
    kind, routing = ("linear", ()) if work == "dense" else ("grouped", (_EXPERTS, 1))
    product = Product(kind, dtype, (Matrix(format, _SIZE, _SIZE),), *routing)
    return problem_of(product, _TOKENS)


def _checked_problems(work: str, dtype: torch.dtype) -> Iterator[ProductProblem]:
    """Their examples have ragged M and N, and the second's a ragged K too."""
    yield _problem(work, dtype)
    halves: Any = _problem(work, dtype, FORMATS["f16"])
    if work == "dense":
        yield replace(halves, wide=False)
    else:
        yield replace(halves, matrices=(replace(halves.matrices[0], wide=False),))


def _contenders(work: str, dtype: torch.dtype, profile: Profile) -> Iterator[Plan]:
    """The plans that a verdict takes."""
    yield plan_for(_problem(work, dtype), profile, _tile(None, work))
    for mode, problem in every(APPLE_TENSOR, _checked_problems(work, dtype)):
        yield plan_for(problem, profile, _tile(mode, work))


def _prompt(work: str, dtype: torch.dtype) -> Operator:
    data = Data(dtype)
    x = data.normal(_TOKENS, _SIZE)
    if work == "dense":
        return Linear(x, data.packed(_FORMAT, _SIZE, _SIZE), _FORMAT.name)
    ids = torch.randint(_EXPERTS, (_TOKENS, 1), generator=data.generator, device=CPU)
    return GroupedLinear(x, ids, data.packed(_FORMAT, _EXPERTS, _SIZE, _SIZE), _FORMAT.name)


def _best_seconds(device: Device, runs: dict[str | None, Run]) -> dict[str | None, float]:
    """They take turns, so that a GPU that is still waking up favours none."""
    rounds = [{mode: device.seconds(run) for mode, run in runs.items()} for _ in range(_ROUNDS)]
    return {mode: min(seconds[mode] for seconds in rounds) for mode in runs}


class MatrixUnits:
    def __init__(self, device: Device, runtime: MetalRuntime, profile: Profile) -> None:
        self._device, self._runtime, self._profile = device, runtime, profile
        self._why_unavailable = why_unavailable(runtime.chip)
        self._verdict = cache(self._remembered_verdict)

    def mode_for(self, product: Product) -> str | None:
        """A key of APPLE_TENSOR, or None for simdgroup matrices."""
        work = "experts" if product.experts else "dense"
        return None if self._why_unavailable else self._verdict(work, product.dtype).mode

    def describe(self, dtypes: Sequence[torch.dtype]) -> str:
        """Afresh, unless the verdicts are on disk."""
        if self._why_unavailable:
            return f"Metal 4 matmul2d: not used, because {self._why_unavailable}"
        lines = ["Metal 4 matmul2d:"]
        for work, dtype in every(_WORKS, dtypes):
            verdict = self._remembered_verdict(work, dtype)
            chosen = f"{verdict.mode} is used" if verdict.mode else "not used"
            lines.append(f"  {work}, {dtype_name(dtype)}: {chosen}")
            lines += [f"    {mode}: {finding}" for mode, finding in verdict.findings.items()]
        return "\n".join(lines)

    def _backend(self, mode: str | None, work: str) -> ShaderBackend:
        return ShaderBackend("metal", self._runtime, self._profile, _tile(mode, work))

    def _remembered_verdict(self, work: str, dtype: torch.dtype) -> Verdict:
        plans = _contenders(work, dtype, self._profile)
        sources = [[metal_source(kernel) for kernel in plan.kernels] for plan in plans]
        key = repr((machine_key(self._runtime), sources))
        if (stored := disk_cache.load(SECTION, key)) is not None:
            return Verdict(*json.loads(stored))
        verdict = self._judge(work, dtype)
        # A wrong result may come from an aborted command buffer that nothing watched.
        if not any(finding.startswith(_WRONG) for finding in verdict.findings.values()):
            disk_cache.store(SECTION, key, json.dumps([verdict.mode, verdict.findings]).encode())
        return verdict

    def _fault(self, mode: str, work: str, dtype: torch.dtype) -> str | None:
        backend, device = self._backend(mode, work), self._device.torch
        for problem in _checked_problems(work, dtype):
            try:
                outcome = try_example(_WORKS[work], problem, backend.geometry, backend, device)
                self._device.confirm_work()
            except GPU_FAILURES:
                raise
            except RuntimeError as error:
                return str(error)
            if not outcome.passed:
                warn_once(
                    f"torch-metalq leaves out its {mode} Metal 4 kernels, which gave {outcome}. "
                    "Results are unaffected. Please report this, with `torch-metalq doctor`."
                )
                return f"{_WRONG}: {outcome}"
        return None

    def _judge(self, work: str, dtype: torch.dtype) -> Verdict:
        Compiler(self._runtime).compile(_contenders(work, dtype, self._profile))
        faults = {mode: self._fault(mode, work, dtype) for mode in APPLE_TENSOR}
        findings = {mode: fault for mode, fault in faults.items() if fault}
        sound = [mode for mode in faults if mode not in findings]
        if not sound:
            return Verdict(None, findings)
        call = _prompt(work, dtype).map(lambda tensor: tensor.to(self._device.torch))

        def run_of(backend: ShaderBackend) -> Run:
            return lambda: [backend.run(call) for _ in range(_CALLS)]

        runs = {mode: run_of(self._backend(mode, work)) for mode in (None, *sound)}
        try:
            seconds = _best_seconds(self._device, runs)
        except GPU_FAILURES:
            raise
        except RuntimeError as error:
            return Verdict(None, findings | dict.fromkeys(sound, f"could not be timed: {error}"))
        speedups = {mode: seconds[None] / seconds[mode] for mode in sound}
        findings |= {
            mode: f"right, at {x:.2f}x the speed of simdgroup matrices"
            for mode, x in speedups.items()
        }
        best = max(sound, key=speedups.__getitem__)
        return Verdict(best if speedups[best] >= _LEAST_SPEEDUP else None, findings)
