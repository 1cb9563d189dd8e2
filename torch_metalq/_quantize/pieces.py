"""Turns the inputs that reach a layer into the moments of each of its matrices, or experts."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from .._nn.float_experts import FloatExperts, takes_every_token
from .lockstep import Arguments
from .moments import EVEN_INNER_TOKENS, Moments, Tally
from .plan import Decision
from .survey import Matrix
from .unread import values_of

# Of all a layer's tokens, to tell what an expert's input is like if it was seldom chosen.
_SAMPLED_TOKENS = 4096
# An expert's coupling takes the square of its rows in memory, and is noise without enough tokens.
_MOST_COUPLED_ROWS, _MOST_ROWS_A_TOKEN = 4096, 4
# The second matrix is rounded too, so even a column of zeros passes some error on.
_SECOND_NOISE = 0.05

Step = list[Decision]
# One window's input to a layer, and what the float model has in its place if that differs.
Pair = tuple[Arguments, Tensor | None]


@dataclass(frozen=True)
class Piece:
    """A matrix, or one expert's part of it, with the moments of its input."""

    decision: Decision
    expert: int | None
    # `[rows, K]` in float. It may be on the host, and in another dtype than the model's.
    weight: Tensor
    # These are measured when they are called, since a visitor may pass over most experts.
    moments: Callable[[], Moments]
    # How errors in the rows' outputs add up or cancel, as `[rows, rows]`, if that can be told.
    coupling: Callable[[], Tensor | None] = lambda: None
    # Where a visitor that changes the weight writes the new values, if a later piece needs them.
    decoded: Callable[[], Tensor | None] = lambda: None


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
        self._experts, self._index, self._stored, self._everyones = experts, index, first, x
        self._chosen = routing[:, index].nonzero()[:, 0]
        # Their squares are what an error costs, but would leave it all to too few tokens.
        weights = routing[self._chosen, index, None].abs()
        self._weights = (weights / weights.mean()).to(x.device)
        self._decoded: Tensor | None = None

    @cached_property
    def _x(self) -> Tensor:
        return self._everyones[self._chosen.to(self._everyones.device)]

    @cached_property
    def _first(self) -> Tensor:
        return self._stored.to(self._x.device).to(self._x.dtype)

    @cached_property
    def _projected(self) -> Tensor:
        return self._experts.projected(self._x, self._first, self._index)

    def decoded(self) -> Tensor:
        self._decoded = self._first.clone()
        return self._decoded

    def first_moments(self, name: str, everyone: Tally) -> Moments:
        tally = Tally(self._x.shape[1], self._x.device)
        tally.add(self._x, weights=self._weights)
        tally.lean_on(everyone)
        return tally.finish(name)

    def coupling(self, name: str, second: Tensor) -> Tensor | None:
        """Errors in two rows meet if they pass the activation together, into like columns."""
        if len(self._stored) > min(_MOST_COUPLED_ROWS, _MOST_ROWS_A_TOKEN * len(self._chosen)):
            return None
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
        if self._decoded is None or torch.equal(self._first, self._decoded):
            tally.add(exact, weights=self._weights)
        else:
            projected = self._experts.projected(self._x, self._decoded, self._index)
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
        coupling = partial(expert.coupling, up.name, second)
        moments = partial(expert.first_moments, up.name, everyone)
        yield Piece(up, index, first, moments, coupling, expert.decoded)
        yield Piece(down, index, second, partial(expert.second_moments, down.name))


class Pieces:
    """Keeps the last moments, since neighbours such as Q, K and V share an input."""

    def __init__(self) -> None:
        self._inputs: list[weakref.ref[Tensor]] = []
        self._moments: Moments | None = None

    def of(self, step: Step, pairs: Sequence[Pair]) -> Iterator[Piece]:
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
