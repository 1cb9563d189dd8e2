"""The two ways to launch the shaders on PyTorch's MPS stream."""

import os
import platform
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

import torch

from .._base.native_libraries import load_mps_bridge
from .._plan.launch import LANES, Kernel, Launch, Plan
from .._plan.source import metal_source
from .device import processor_name
from .program import Call, Instruction, Launches, NativeReplayer, Program, Replayer
from .runtime import Runtime


class MetalRuntime(Runtime, Protocol):
    route: str
    chip: str


def machine_key(runtime: MetalRuntime) -> tuple[object, ...]:
    """All but the source that a verdict on a kernel depends on."""
    system = (platform.platform(), platform.version(), str(torch.__version__))
    return runtime.chip, (runtime.route, os.environ.get("PYTORCH_MPS_FAST_MATH")), system


class _BridgeReplayer(NativeReplayer):
    """csrc/mps/program.h."""

    def __init__(self, bridge: Any, text_of: Callable[[Plan], list[int]]) -> None:
        super().__init__(bridge)
        self._text_of = text_of

    def lower(self, work: Call | Launches) -> Any:
        if isinstance(work, Call):
            return super().lower(work)
        return self._ops.planned_call(work.given, work.offsets[:-1], self._text_of(work.plan))

    def program(self, instructions: Sequence[Instruction], scratch: torch.Tensor | None) -> Program:
        parts = []
        for are_launches, run in groupby(instructions, attrgetter("is_ours")):
            lowered = [instruction.lowered for instruction in run]
            parts += [self._ops.launch_run(lowered, scratch)] if are_launches else lowered
        return self._joined(parts)


class BridgeRuntime:
    """csrc/mps. It also becomes the ops' MPS kernel, and replays a repeated call without Python."""

    route = "bridge"
    compiles_on_any_thread = True

    def __init__(self, commit_interval: int) -> None:
        load_mps_bridge()
        self._bridge = torch.ops._metalq_bridge
        self._bridge.set_commit_interval(commit_interval)
        self._bridge.serve("metalq")
        self.chip: str = self._bridge.device_name()
        self._numbers: dict[Kernel, int] = {}
        self._text = lru_cache(maxsize=4096)(self._assemble)
        self.replayer: Replayer = _BridgeReplayer(self._bridge, self._text)

    def compile(self, launch: Launch) -> int:
        kernel = launch.kernel
        if kernel not in self._numbers:
            source = metal_source(kernel)
            self._numbers[kernel] = self._bridge.compile(
                source, kernel.name, kernel.threads, kernel.needs_metal_4
            )
        return self._numbers[kernel]

    def _assemble(self, plan: Plan) -> list[int]:
        """The plan as bridge.h describes it, for `parse`."""
        return [
            number
            for launch in plan.launches
            for number in (
                *(self.compile(launch), launch.groups),
                *(len(launch.operands), *launch.operands),
                *(len(launch.params), *launch.params),
            )
        ]

    def launch(self, plan: Plan, operands: Sequence[torch.Tensor]) -> None:
        self._bridge.launch(operands, len(operands) - len(plan.allocations), self._text(plan))

    def watch_work(self) -> int:
        return int(self._bridge.watch_work())

    def confirm_work(self, mark: int | None) -> int:
        return int(self._bridge.confirm_work(mark))


class CompileShaderRuntime:
    """torch.mps.compile_shader, which needs no compiler but goes through Python for each launch."""

    route = "compile_shader"
    # torch promises nothing about that.
    compiles_on_any_thread = False

    def __init__(self) -> None:
        self.chip = processor_name()
        self._compiled: dict[Kernel, tuple[Any, Any]] = {}
        self.replayer = Replayer(self.launch)

    def compile(self, launch: Launch) -> Any:
        kernel = launch.kernel
        if kernel not in self._compiled:
            try:
                library = torch.mps.compile_shader(metal_source(kernel))
                function = getattr(library, kernel.name)
            except (RuntimeError, SyntaxError) as error:
                raise RuntimeError(f"Metal could not compile {kernel.name}: {error}") from error
            most, lanes = function.max_threads_per_threadgroup, function.thread_execution_width
            if kernel.threads > most or lanes != LANES:
                raise RuntimeError(
                    f"{kernel.name} needs {kernel.threads} threads in simdgroups of {LANES}, "
                    f"but this GPU gives it up to {most} in simdgroups of {lanes}"
                )
            # The library owns the function's pipeline.
            self._compiled[kernel] = (library, function)
        return self._compiled[kernel][1]

    def launch(self, plan: Plan, operands: Sequence[torch.Tensor]) -> None:
        for launch in plan.launches:
            threads = launch.kernel.threads
            self.compile(launch)(
                *(operands[i] for i in launch.operands),
                list(launch.params),
                threads=launch.groups * threads,
                group_size=threads,
            )
