"""Times a run of calls with Python left out, since it would outlast a small kernel."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle, islice

import torch
from torch import Tensor

from .._backends.shader import ShaderBackend
from .._plan import Geometry, Launch, Plan
from .workload import Calls

Run = Callable[[], object]

# Long beside the cost of waiting for a GPU.
_RUN_SECONDS = 0.003
_MOST_CALLS = 256


@dataclass
class _Recorder:
    """A runtime that launches nothing."""

    launched: list[tuple[Plan, Sequence[Tensor]]] = field(default_factory=list)

    def launch(self, plan: Plan, operands: Sequence[Tensor]) -> None:
        self.launched.append((plan, operands))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _as_graph(run: Run, device: torch.device) -> Run:
    """Not through torch.cuda.graph, which empties the allocator's cache at each capture."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_side_stream(device)):
        # Kernels are loaded and workspaces allocated here, outside the capture.
        run()
        torch.cuda.synchronize(device)
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


def seconds_of(run: Run, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


class Clock:
    """For one product at one count of tokens. Every geometry makes as many calls as `usual`."""

    def __init__(self, backend: ShaderBackend, calls: Calls, usual: Geometry) -> None:
        self._backend, self._calls, self._device = backend, calls, calls.expected.device
        # Geometries share their results and scratch, which would otherwise add up.
        self._made: dict[object, Tensor] = {}
        self._count = 1
        while True:
            self._runs = {usual: self._run_of(usual)}
            seconds = self.seconds(usual) * self._count
            if seconds >= _RUN_SECONDS / 2 or self._count == _MOST_CALLS:
                break
            self._count = min(_MOST_CALLS, math.ceil(self._count * _RUN_SECONDS / seconds))

    def _as_one_plan(self, plan: Plan, used: Sequence[Tensor], turns: list[list[Tensor]]) -> Run:
        inputs = len(used) - len(plan.allocations)
        made = [
            self._made.setdefault((i, allocation), tensor)
            for i, (allocation, tensor) in enumerate(
                zip(plan.allocations, used[inputs:], strict=True)
            )
        ]
        operands, launches = [*used[:inputs], *made], list[Launch]()
        numbers = [[id(tensor) for tensor in used].index(id(first)) for first in turns[0]]
        for turn in turns:
            moved = {number: len(operands) + i for i, number in enumerate(numbers)}
            operands += turn
            launches += (
                replace(launch, operands=tuple(moved.get(n, n) for n in launch.operands))
                for launch in plan.launches
            )
        return partial(self._backend.runtime.launch, Plan((), tuple(launches)), operands)

    def _run_of(self, geometry: Geometry) -> Run:
        calls, backend = self._calls, replace(self._backend, geometry=geometry)
        turns = list(islice(cycle(calls.turns), self._count))
        recorder = _Recorder()
        result = calls.run(replace(backend, runtime=recorder), turns[0])

        def one_by_one() -> None:
            for turn in turns:
                calls.run(backend, turn)

        run: Run = one_by_one
        if len(recorder.launched) == 1:
            plan, used = recorder.launched[0]
            # Otherwise the call does more than its plan says.
            if {id(result), *map(id, turns[0])} <= set(map(id, used)):
                run = self._as_one_plan(plan, used, turns)
        if self._device.type == "cuda":
            # A graph holds addresses, so the tensors must outlive it. `_made` and `_calls` do.
            run = _as_graph(run, self._device)
        run()
        return run

    def seconds(self, geometry: Geometry) -> float:
        """A call."""
        if geometry not in self._runs:
            self._runs[geometry] = self._run_of(geometry)
        return seconds_of(self._runs[geometry], self._device) / self._count
