"""Lets a repeated call on CUDA skip its checks and planning, as csrc/mps/replay.cpp does on MPS.

The first call with given shapes goes to the op's kernel. If that made one launch call, on the op's
own tensors and some new ones, and returned the first new one, it is remembered.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._plan import Plan
from .operands import WIDE_LOAD_BYTES

Launcher = Callable[[Plan, Sequence[Tensor]], None]

# Each prompt length brings new shapes, so the memory of them must be bounded.
_MOST_REPLAYS = 4096


class _Launched(NamedTuple):
    launch: Launcher
    plan: Plan
    operands: Sequence[Tensor]


class _Recording(threading.local):
    launches: list[_Launched] | None = None


_recording = _Recording()


def note_launch(launch: Launcher, plan: Plan, operands: Sequence[Tensor]) -> None:
    if _recording.launches is not None:
        _recording.launches.append(_Launched(launch, plan, operands))


def _record(
    kernel: Callable[..., Tensor], arguments: Sequence[Any]
) -> tuple[Tensor, list[_Launched]]:
    outer, launches = _recording.launches, list[_Launched]()
    _recording.launches = launches
    try:
        return kernel(*arguments), launches
    finally:
        _recording.launches = outer


def replaying(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    replays: dict[tuple[Any, ...], tuple[Launcher, Plan]] = {}

    def run(*arguments: Any) -> Tensor:
        operands, facts = [], []
        for argument in arguments:
            if isinstance(argument, Tensor):
                operands.append(argument)
                place = (argument.get_device(), argument.data_ptr() % WIDE_LOAD_BYTES)
                argument = (argument.shape, argument.stride(), argument.dtype, place)
            facts.append(argument)
        signature, inputs = tuple(facts), len(operands)

        if replay := replays.get(signature):
            launch, plan = replay
            operands += [operands[0].new_empty(a.shape, dtype=a.dtype) for a in plan.allocations]
            launch(plan, operands)
            return operands[inputs]

        result, launches = _record(kernel, arguments)
        if len(launches) == 1:
            launch, plan, used = launches[0]
            if len(used) == inputs + len(plan.allocations) and all(
                a is b for a, b in zip([*operands, result], used, strict=False)
            ):
                if len(replays) >= _MOST_REPLAYS:
                    replays.clear()
                replays[signature] = (launch, plan)
        return result

    return run
