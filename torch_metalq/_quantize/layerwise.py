"""Takes a model through calibration text one layer at a time, and hands over each matrix.

Every window of the text waits at a layer until all have come, so only that layer's float weights
and Hessian are ever in memory. When the layers are packed on the way, each window goes through
twice: in float, and through the packed layers, whose errors the later ones can then make up for.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._nn.moe import FloatExperts, takes_every_token
from .calibration import evaluating, output_layer, run_window
from .lockstep import Arguments, Lockstep
from .moments import Moments, Tally
from .plan import Decision
from .survey import Matrix, find_matrices
from .unread import values_of, weights_at_hand

Step = list[Decision]
# One window's input to a layer, and what the float model has in its place if that differs.
_Pair = tuple[Arguments, Tensor | None]


@dataclass(frozen=True)
class Piece:
    """A matrix, or one expert's part of it, with the moments of its input."""

    decision: Decision
    expert: int | None
    # `[rows, K]` in float. It may be on the host, and in another dtype than the model's.
    weight: Tensor
    moments: Moments
    # If given, a visitor that changes the weight writes the new values here.
    decoded: Tensor | None = None


def float_rows(matrix: Matrix) -> Tensor:
    values = values_of(matrix.parameter)
    return values.mT if matrix.is_transposed else values


def routing_of(experts: FloatExperts, calls: Iterable[Arguments]) -> Tensor:
    """How much each token's result counts in each expert, as `[tokens, experts]` on the host."""
    count, parts = len(experts.module.down_proj), []  # type: ignore[arg-type]
    for x, *choice in calls:
        if takes_every_token(type(experts.module)):
            # Each expert has its own copy of the tokens, already scaled.
            chosen = x.reshape(count, -1, x.shape[-1]).any(dim=-1).cpu()
            parts.append(torch.block_diag(*chosen.float()).T)
        else:
            ids, weights = (t.cpu().reshape(-1, t.shape[-1]) for t in choice[:2])
            # An id that names no expert adds nothing.
            ids = ids.where((ids >= 0) & (ids < count), count).long()
            spread = weights.new_zeros(len(ids), count + 1, dtype=torch.float32)
            parts.append(spread.scatter_add_(1, ids, weights.float())[:, :count])
    return torch.cat(parts)


def _expert_pieces(step: Step, experts: FloatExperts, pairs: Sequence[_Pair]) -> Iterator[Piece]:
    by_name = {decision.matrix.uses[0].parameter_name: decision for decision in step}
    up, down = (by_name[name] for name in experts.names)
    module, routing = experts.module, routing_of(experts, (call for call, _ in pairs))
    has_bias = getattr(module, "has_bias", False)
    biases = getattr(module, f"{experts.names[0]}_bias").float() if has_bias else None
    x = torch.cat([call[0].flatten(0, -2) for call, _ in pairs])
    is_paired = all(e is not None and e.shape == call[0].shape for call, e in pairs)
    exact = torch.cat([e.flatten(0, -2) for _, e in pairs if e is not None]) if is_paired else None
    everyone = Tally(x.shape[1], x.device)
    for part in x[routing.any(dim=1).to(x.device)].split(4096):
        everyone.add(part)

    stacks = zip(float_rows(up.matrix), float_rows(down.matrix), strict=True)
    for expert, (first, second) in enumerate(stacks):
        chosen = routing[:, expert].nonzero()[:, 0]
        weights = routing[chosen, expert, None]
        weights = (weights / weights.square().mean().sqrt()).to(x.device)
        chosen = chosen.to(x.device)
        own = x[chosen].float()
        own_exact = None if exact is None else exact[chosen].float()
        tally = Tally(own.shape[1], x.device)
        tally.add(own, own_exact, weights)
        tally.lean_on(everyone)
        first = first.to(x.device).float()
        decoded = first.clone()
        yield Piece(up, expert, first, tally.finish(up.name), decoded)

        # No hook reaches the down projection's input, so it is computed here.
        bias = None if biases is None else biases[expert]
        if own_exact is not None:
            own_exact = experts.activated(F.linear(own_exact, first, bias))
        tally = Tally(second.shape[1], x.device)
        tally.add(experts.activated(F.linear(own, decoded, bias)), own_exact, weights)
        yield Piece(down, expert, second, tally.finish(down.name))


class _Pieces:
    """Keeps the last moments, since neighbours such as Q, K and V share an input."""

    def __init__(self) -> None:
        self._inputs: list[weakref.ref[Tensor]] = []
        self._moments: Moments | None = None

    def of(self, step: Step, pairs: Sequence[_Pair]) -> Iterator[Piece]:
        decision, inputs = step[0], [call[0] for call, _ in pairs]
        matrix = decision.matrix
        if matrix.is_table or [id(x()) for x in self._inputs] != list(map(id, inputs)):
            self._inputs, self._moments = [], None
        if experts := matrix.experts:
            yield from _expert_pieces(step, experts, pairs)
            return
        if self._moments is None:
            tally = Tally(matrix.width, inputs[0].device)
            for call, exact in pairs:
                tally.add(call[0], exact)
            self._moments = tally.finish(decision.name, is_table=matrix.is_table)
            self._inputs = list(map(weakref.ref, inputs))
        yield Piece(decision, None, float_rows(matrix), self._moments)


def _multiplying_modules(model: nn.Module) -> list[nn.Module]:
    matrices = find_matrices(model)
    found = {u.module for m in matrices for u in m.uses if u.is_linear or m.experts}
    return [module for module in model.modules() if module in found]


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
    lockstep = Lockstep(floats * 2 if pack else floats, _multiplying_modules(model))
    pieces = _Pieces()

    def visit_all(step: Step, calls: dict[int, Arguments]) -> bool:
        pairs: list[_Pair] = [(call, None) for call in calls.values()]
        if pack:
            exact = {i + count: call[0] for i, call in calls.items()}
            pairs = [(call, exact.get(i)) for i, call in calls.items() if i >= count]
        if not any(call[0].numel() for call, _ in pairs):
            return False
        for piece in pieces.of(step, pairs):
            visit(piece)
        return True

    total = sum(step[0].matrix.takes_activations for step in steps)
    bar: Any = tqdm(desc="Calibrating", total=total, unit=" layers", disable=not progress)
    with bar, evaluating(model), torch.no_grad(), lockstep:
        for module in lockstep.stops():
            waiting, step = list(lockstep.calls(module)), left.get(module)
            is_visited = step is not None and visit_all(step, lockstep.calls(module))
            # Nothing reads the logits, which for a large vocabulary would dwarf all else.
            is_last = module is head
            in_float = [] if is_last else [i for i in waiting if i < count or not is_visited]
            with weights_at_hand(module) if in_float else nullcontext():
                lockstep.resume(in_float)
            if step and is_visited:
                if pack:
                    pack(step)
                left = {other: each for other, each in left.items() if each is not step}
                bar.update()
            if is_last:
                break
            lockstep.resume(i for i in waiting if i not in in_float)
        bar.total = bar.n
    return list({id(step): step for step in left.values()}.values())
