"""A compiled kernel, and running it on tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .child import SCHEDULES, Launch, run_in_child
from .compiler import build_library
from .errors import KernelFault
from .views import View

Extent = int | Sequence[int]

_MAX_INLINE_BYTES = 4096


@dataclass(frozen=True)
class Pipeline:
    name: str
    library: Path

    def run(
        self,
        groups: Extent,
        threads: Extent,
        buffers: Sequence[torch.Tensor],
        params: Sequence[int] = (),
        *,
        schedule: str = "both",
        timeout: int = 300,
    ) -> None:
        """Runs `groups` threadgroups of `threads` threads, and writes the results in place.

        `params`, if there are any, are bound as int64s to the buffer after the last tensor. Equal
        views share their memory; other views of one storage do not. A KernelFault leaves every
        tensor as it was.
        """
        if schedule not in (*SCHEDULES, "both"):
            raise ValueError(f"schedule is 'forward', 'reverse' or 'both', not {schedule!r}")
        if 8 * len(params) > _MAX_INLINE_BYTES:
            raise KernelFault(f"{8 * len(params)} bytes of parameters; the limit is 4096")
        block = [torch.tensor(list(params), dtype=torch.int64)] if len(params) else []
        bound = [View(tensor) for tensor in [*buffers, *block]]
        views = {view.identity: view for view in bound}
        launch = Launch(
            library=self.library,
            groups=_three_axes(groups),
            threads=_three_axes(threads),
            views=list(views.values()),
            bindings=[list(views).index(view.identity) for view in bound],
            timeout=timeout,
        )
        results = run_in_child(launch, "forward" if schedule == "both" else schedule)
        if schedule == "both":
            _require_same_bits(launch, results, run_in_child(launch, "reverse"))
        for index, runs in results.items():
            launch.views[index].write(runs)


def compile_kernel(
    source: str, name: str, *, sanitize: bool = True, lane_layout: int = 0
) -> Pipeline:
    """Checks `source` as Metal, and compiles the kernel that the host knows as `name`.

    With `sanitize=False`, any process can pass the pipeline's library to `metal_sim_launch` in
    `scheduler_library()`; see native/scheduler.h. Memory accesses are not checked then.
    `lane_layout`, 0 or 1, decides which lane holds what of a cooperative tensor.
    """
    return Pipeline(name, build_library(source, name, sanitize=sanitize, lane_layout=lane_layout))


def _three_axes(extent: Extent) -> tuple[int, int, int]:
    axes = tuple(extent) if isinstance(extent, Sequence) else (extent, 1, 1)
    if len(axes) != 3 or not all(0 <= axis < 2**32 for axis in axes):
        raise ValueError(f"an extent is one or three 32-bit counts, not {extent!r}")
    return axes


def _require_same_bits(launch: Launch, forward: dict, reverse: dict) -> None:
    for index, runs in forward.items():
        if torch.equal(runs, reverse[index]):
            continue
        differences = (runs != reverse[index]).nonzero()
        run, byte = differences[0].tolist()
        first = int(launch.views[index].run_offsets[run]) + byte
        raise KernelFault(
            f"the result depends on the schedule: {len(differences)} bytes of buffer "
            f"{launch.bindings.index(index)} differ, first at byte {first}. Is a barrier missing?"
        )
