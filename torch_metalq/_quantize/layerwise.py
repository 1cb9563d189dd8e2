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
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.heap import Trimmer
from .._nn.moe import FloatExperts, takes_every_token
from .calibration import evaluating, output_layer, run_window
from .lockstep import Arguments, Lockstep
from .moments import EVEN_INNER_TOKENS, Moments, Tally
from .plan import Decision
from .survey import Matrix, find_matrices, is_router
from .unread import values_of, weights_at_hand

# Of all a layer's tokens, to tell what an expert's input is like if it was seldom chosen.
_SAMPLED_TOKENS = 4096
# The memory that may be stranded in the heap, where every pass leaves holes.
_SLACK_BYTES = 32 << 20
# An expert's coupling takes the square of its rows in memory, and is noise without enough tokens.
_MOST_COUPLED_ROWS, _MOST_ROWS_A_TOKEN = 4096, 4
# The second matrix is rounded too, so even a column of zeros passes some error on.
_SECOND_NOISE = 0.05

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
    # These are measured when they are called, since a visitor may pass over most experts.
    moments: Callable[[], Moments]
    # If given, it tells how errors in the rows' outputs add up or cancel, as `[rows, rows]`.
    coupling: Callable[[], Tensor] | None = None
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


class _Expert:
    """One expert with its tokens. No hook reaches its inner values, so they are computed here."""

    def __init__(
        self, experts: FloatExperts, index: int, first: Tensor, x: Tensor, routing: Tensor
    ) -> None:
        self._experts, self._index = experts, index
        chosen = routing[:, index].nonzero()[:, 0]
        self._x = x[chosen.to(x.device)]
        # Their squares are what an error costs, but would leave it all to too few tokens.
        weights = routing[chosen, index, None].abs()
        self._weights = (weights / weights.mean()).to(x.device)
        self._first = first.to(x.device).to(x.dtype)
        self.decoded = self._first.clone()

    @cached_property
    def _projected(self) -> Tensor:
        return self._experts.projected(self._x, self._first, self._index)

    def first_moments(self, name: str, everyone: Tally) -> Moments:
        tally = Tally(self._x.shape[1], self._x.device)
        tally.add(self._x, weights=self._weights)
        tally.lean_on(everyone)
        return tally.finish(name)

    def coupling(self, name: str, second: Tensor) -> Tensor:
        """Errors in two rows meet if they pass the activation together, into like columns."""
        with torch.inference_mode(False), torch.enable_grad():
            projected = self._projected.to(torch.float32, copy=True).requires_grad_()
            inner = self._experts.activated(projected.clone())
            numbers = torch.arange(inner.shape[1], device=inner.device).to(inner).expand_as(inner)
            slopes, numbered = (
                torch.autograd.grad(inner, projected, each, retain_graph=True)[0]
                for each in (torch.ones_like(inner), numbers)
            )
        # The inner value that each row feeds, whatever the layout of the gate.
        fed = (numbered.abs().sum(0) / slopes.abs().sum(0)).nan_to_num(0).round().long()
        fed = fed.clamp(max=inner.shape[1] - 1)
        second = second.to(inner.device).float()
        likeness = second.T @ second
        likeness.diagonal().add_(_SECOND_NOISE * likeness.diagonal().mean())
        tally = Tally(len(fed), inner.device)
        tally.add(slopes, weights=self._weights)
        return tally.finish(name).hessian.mul_(likeness[fed[:, None], fed])

    def second_moments(self, name: str) -> Moments:
        """The second product can make up for the errors of the first."""
        exact = self._experts.activated(self._projected)
        tally = Tally(exact.shape[1], exact.device)
        if torch.equal(self._first, self.decoded):
            tally.add(exact, weights=self._weights)
        else:
            projected = self._experts.projected(self._x, self.decoded, self._index)
            tally.add(self._experts.activated(projected), exact, self._weights)
        return tally.finish(name, even_tokens=EVEN_INNER_TOKENS)


def _expert_pieces(step: Step, experts: FloatExperts, calls: list[Arguments]) -> Iterator[Piece]:
    by_name = {decision.matrix.uses[0].parameter_name: decision for decision in step}
    up, down = (by_name[name] for name in experts.names)
    routing = routing_of(experts, calls)
    x = torch.cat([call[0].flatten(0, -2) for call in calls])
    everyone, routed = Tally(x.shape[1], x.device), routing.any(dim=1).nonzero()[:, 0]
    everyone.add(x[routed[:: len(routed) // _SAMPLED_TOKENS + 1].to(x.device)])

    stacks = zip(float_rows(up.matrix), float_rows(down.matrix), strict=True)
    for index, (first, second) in enumerate(stacks):
        expert = _Expert(experts, index, first, x, routing)
        tokens = int(routing[:, index].count_nonzero())
        is_coupled = len(first) <= min(_MOST_COUPLED_ROWS, _MOST_ROWS_A_TOKEN * tokens)
        coupling = partial(expert.coupling, up.name, second) if is_coupled else None
        moments = partial(expert.first_moments, up.name, everyone)
        yield Piece(up, index, first, moments, coupling, expert.decoded)
        yield Piece(down, index, second, partial(expert.second_moments, down.name))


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
        moments = self._moments
        yield Piece(decision, None, float_rows(matrix), lambda: moments)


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
