"""Takes a model through calibration text one layer at a time, and hands over each matrix.

Every window of the text waits at a layer until all have come, so only that layer's float weights
and Hessian are ever in memory. When the layers are packed on the way, the windows go on through
the packed ones. In a dense model each also goes through in float, so that later layers can make up
for the errors of earlier ones.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.heap import Trimmer
from .calibration import evaluating, output_layer, run_window
from .lockstep import Arguments, Lockstep
from .pieces import Pair, Piece, Pieces, Step
from .survey import find_matrices, is_router
from .unread import weights_at_hand

# The memory that may be stranded in the heap, where every pass leaves holes.
_SLACK_BYTES = 32 << 20


def _multiplying_modules(model: nn.Module) -> list[nn.Module]:
    matrices = find_matrices(model)
    found = {u.module for m in matrices for u in m.uses if u.is_linear or m.experts}
    return [module for module in model.modules() if module in found]


def _is_sparse(model: nn.Module) -> bool:
    return any(m.experts or is_router(model, m.uses[0]) for m in find_matrices(model))


def visit_layers(
    model: nn.Module,
    windows: Tensor,
    steps: Sequence[Step],
    visit: Callable[[Piece], object],
    pack: Callable[[Step], object] | None = None,
    progress: bool = False,
) -> list[Step]:
    """Visit each piece of `steps` as the text reaches it, and return the steps that it never did.

    `pack`, if given, is called once a step's pieces have all been visited, to change its modules.
    """
    left = {use.module: step for step in steps for use in step[0].matrix.uses}
    device, head, count = next(model.parameters()).device, output_layer(model), len(windows)
    floats = [partial(run_window, model, ids[None].to(device)) for ids in windows]
    # In a sparse model, most of the drift is a change of experts, which nothing can make up for.
    twice = pack is not None and not _is_sparse(model)
    lockstep = Lockstep(floats * 2 if twice else floats, _multiplying_modules(model))
    pieces, trimmer = Pieces(), Trimmer(_SLACK_BYTES, period=1)

    def resume(numbers: Iterable[int]) -> None:
        for number in numbers:
            lockstep.resume([number])
            trimmer.after(0)

    def visit_all(step: Step, calls: dict[int, Arguments]) -> bool:
        pairs: list[Pair] = [(call, None) for call in calls.values()]
        if twice:
            exact = {i + count: call[0] for i, call in calls.items()}
            pairs = [(call, exact.get(i)) for i, call in calls.items() if i >= count]
        if not any(call[0].numel() for call, _ in pairs):
            return False
        for piece in pieces.of(step, pairs):
            visit(piece)
            trimmer.after(0)
        return True

    total = sum(step[0].matrix.takes_activations for step in steps)
    bar: Any = tqdm(desc="Calibrating", total=total, unit=" layers", disable=not progress)
    with bar, evaluating(model), torch.no_grad(), lockstep:
        for module in lockstep.stops():
            waiting, step = list(lockstep.calls(module)), left.get(module)
            is_visited = step is not None and visit_all(step, lockstep.calls(module))
            # Nothing reads the logits, which for a large vocabulary would dwarf all else.
            is_last = module is head
            will_change = is_visited and pack is not None
            in_float = [i for i in waiting if not will_change or (twice and i < count)]
            in_float = [] if is_last else in_float
            with weights_at_hand(module) if in_float else nullcontext():
                resume(in_float)
            if step and is_visited:
                if pack:
                    pack(step)
                left = {other: each for other, each in left.items() if each is not step}
                bar.update()
            if is_last:
                break
            resume(i for i in waiting if i not in in_float)
        bar.total = bar.n
    return list({id(step): step for step in left.values()}.values())
