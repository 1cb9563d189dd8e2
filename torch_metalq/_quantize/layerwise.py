"""Takes a model through calibration text one layer at a time, and hands over each matrix.

Every window of the text waits at a layer until all have come, so only that layer's float weights
and Hessian are ever in memory. When the layers are packed on the way, the windows go on through
the packed ones. In a dense model each also goes through in float, so that later layers can make up
for the errors of earlier ones.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.heap import Trimmer
from .._nn.moe import FloatExperts, takes_every_token
from .calibration import evaluating, output_layer, run_window
from .lockstep import Arguments, Lockstep
from .moments import Moments, Tally
from .plan import Decision
from .survey import Matrix, find_matrices, is_router
from .unread import values_of, weights_at_hand

# Of all a layer's tokens, to tell what an expert's input is like if it was seldom chosen.
_SAMPLED_TOKENS = 4096
# The memory that may be stranded in the heap, where every pass leaves holes.
_SLACK_BYTES = 32 << 20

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


def _expert_pieces(step: Step, experts: FloatExperts, calls: list[Arguments]) -> Iterator[Piece]:
    by_name = {decision.matrix.uses[0].parameter_name: decision for decision in step}
    up, down = (by_name[name] for name in experts.names)
    routing = routing_of(experts, calls)
    x = torch.cat([call[0].flatten(0, -2) for call in calls])
    everyone, routed = Tally(x.shape[1], x.device), routing.any(dim=1).nonzero()[:, 0]
    everyone.add(x[routed[:: len(routed) // _SAMPLED_TOKENS + 1].to(x.device)])

    stacks = zip(float_rows(up.matrix), float_rows(down.matrix), strict=True)
    for expert, (first, second) in enumerate(stacks):
        chosen = routing[:, expert].nonzero()[:, 0]
        # Their squares are what an error costs, but would leave it all to too few tokens.
        weights = routing[chosen, expert, None].abs()
        weights = (weights / weights.mean()).to(x.device)
        own = x[chosen.to(x.device)]
        tally = Tally(own.shape[1], x.device)
        tally.add(own, weights=weights)
        tally.lean_on(everyone)
        given = first.to(x.device).to(x.dtype)
        decoded = given.clone()
        yield Piece(up, expert, first, tally.finish(up.name), decoded)

        # No hook reaches the down projection's input, so it is computed here. It can make up for
        # the errors of its own expert's first product.
        exact = experts.activated(experts.projected(own, given, expert))
        tally = Tally(second.shape[1], x.device)
        if torch.equal(given, decoded):
            tally.add(exact, weights=weights)
        else:
            tally.add(experts.activated(experts.projected(own, decoded, expert)), exact, weights)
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
            yield from _expert_pieces(step, experts, [call for call, _ in pairs])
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
    pieces, trimmer = _Pieces(), Trimmer(_SLACK_BYTES, period=1)

    def resume(numbers: Iterable[int]) -> None:
        for number in numbers:
            lockstep.resume([number])
            trimmer.after(0)

    def visit_all(step: Step, calls: dict[int, Arguments]) -> bool:
        pairs: list[_Pair] = [(call, None) for call in calls.values()]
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
