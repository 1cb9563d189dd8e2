"""A model's own MTP head, which guesses a token from the one before and the state before that."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ...._device import device_for
from ...._step.recorder import UnrecordableError
from ... import compat
from ...mtp import Head, head_of
from .. import chunks
from ..caches import cache_argument, shared_length
from ..hidden import Listener
from ..inputs import next_capacity
from ..priming import primed
from ..recordings import Recordings
from ..state import MOST_IDLE_BYTES, MOST_TOKENS, Inputs, State
from .drafter import Drafter, greedy_guesses
from .pace import MOST_GUESSES, STEP_SIZES

# A chunk of a prompt, after the few states whose next tokens were not yet known.
_MOST_WAITING = MOST_TOKENS + STEP_SIZES[-1]


class _AsModel(nn.Module):
    """The head as a language model, whose steps are then recorded like any other's."""

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.head, self.config, self.device = head, head.model.config, model.device
        self.table, self.output = model.get_input_embeddings(), model.get_output_embeddings()
        # The state before each of a step's tokens, and that which it makes of the last.
        self.given = head.hnorm.weight.new_zeros(MOST_TOKENS, self.config.hidden_size)
        self.made = torch.zeros_like(self.given[0])

    def is_backend_compatible(self) -> bool:
        return True

    def forward(self, input_ids: Tensor, return_dict: bool = True, **arguments: Any) -> Any:
        given = self.given[None, : input_ids.shape[1]]
        last = self.head(self.table(input_ids), given, use_cache=True, **arguments)[:, -1:]
        self.made.copy_(last[0, 0])
        return compat.ModelOutput(logits=self.output(last))


class _Replayed:
    """The head's steps, and a cache with one entry for each state that it has been given."""

    def __init__(self, model: _AsModel) -> None:
        """Raises UnrecordableError."""
        self._model, recordings = model, Recordings(model)
        cache = DynamicCache(config=model.config)
        chosen = torch.zeros(2, 1, dtype=torch.int64, device=model.device)
        # Only distances matter to it, so its positions simply count its entries.
        positions = torch.zeros_like(chosen[:1])
        inputs = Inputs(chosen, cache, 0, sys.maxsize, positions, None, cache_argument(), ())
        with primed(cache, recordings.cache_shapes(model, inputs), 1):
            self.state = State(inputs, True, partial(next_capacity, sys.maxsize))
        self._one = recordings.token_step(model, self.state)
        self._several = recordings.chunk_step(model, self.state)

    def _cut(self, count: int) -> list[chunks.Chunk]:
        # Each step reads the whole output matrix, so what a check has accepted goes in one.
        if count <= STEP_SIZES[-1]:
            return [chunks.Chunk(count, count)]
        device = device_for(self._model.device)
        spare = MOST_TOKENS if device.is_gpu else None
        return chunks.narrowing_cut(count, MOST_TOKENS, spare, self.state.held, device.chunk_reach)

    def take(self, tokens: list[int], states: Tensor) -> Tensor:
        """Each token with the model's state before it. Gives the logits after the last."""
        state, done = self.state, 0
        for count, size in self._cut(len(tokens)):
            self._model.given[:count] = states[done : done + count]
            if size == 1:
                state.inputs.chosen[0].fill_(tokens[done])
            else:
                state.load(torch.tensor([tokens[done : done + count]], device="cpu"), tokens=size)
            logits = state.run(self._one if size == 1 else self._several, size)
            state.go_back(size - count)
            done += count
        return logits

    def _step_on(self) -> Tensor:
        """For a guess, the head's own state stands in for the model's."""
        self._model.given[0] = self._model.made
        return self.state.run(self._one)

    def guess(self, logits: Tensor, count: int) -> list[int]:
        guesses = greedy_guesses(logits, self.state.inputs.chosen, count, self._step_on)
        # Even a right guess gets a new entry, from the model's own state.
        self.state.go_back(count - 1)
        return guesses


class _Context:
    """What the head has been told of a sequence. It serves later calls that begin alike."""

    def __init__(self, model: Any) -> None:
        with torch.inference_mode(False):
            self._model = _AsModel(model, head_of(model))
            self._waiting = self._model.given.new_zeros(_MOST_WAITING, self._model.given.shape[1])
        self._replayed: _Replayed | str | None = None
        # The sequence from the position `_offset` on, since a call may come without its start.
        self._tokens, self._offset = list[int](), 0
        # By the positions of states: the cache ends with all those from `_since` up to `_first`,
        # and those from there up to `_end` are waiting.
        self._since = self._first = self._end = 0

    @property
    def is_small(self) -> bool:
        replayed = self._replayed
        return not isinstance(replayed, _Replayed) or replayed.state.nbytes <= MOST_IDLE_BYTES

    def _steps(self) -> _Replayed:
        if self._replayed is None:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._replayed = _Replayed(self._model)
            except UnrecordableError as reason:
                self._replayed = f"its MTP head cannot be replayed: {reason}"
        if isinstance(self._replayed, str):
            raise UnrecordableError(self._replayed)
        return self._replayed

    def _forget_from(self, position: int) -> None:
        self._end = min(self._end, position)
        if position < self._first:
            if isinstance(replayed := self._replayed, _Replayed):
                is_all = position < self._since
                replayed.state.go_back(replayed.state.held if is_all else self._first - position)
            self._since, self._first, self._end = min(self._since, position), position, position

    def begin(self, tokens: list[int], offset: int) -> None:
        """`tokens` grows as the call goes on."""
        shared = 0 if offset or self._offset else shared_length(self._tokens, tokens)
        # The model never ran the last token, and an entry depends on the token after its state.
        known = min(shared, len(self._tokens) - 1)
        self._forget_from(max(0, known if self._first < shared else shared - 1))
        self._tokens, self._offset = tokens, offset

    def _catch_up(self) -> Tensor | None:
        """Over the waiting states whose next tokens are known. None if there are none."""
        start = self._first + 1 - self._offset
        if not (tokens := self._tokens[start : start + self._end - self._first]):
            return None
        logits = self._steps().take(tokens, self._waiting)
        self._first += len(tokens)
        if left := self._end - self._first:
            self._waiting[:left] = self._waiting[len(tokens) : len(tokens) + left].clone()
        return logits

    def note(self, end: int, states: Tensor) -> None:
        start = max(end - len(states), self._offset - 1)
        if start <= self._end:
            self._forget_from(start)
        else:
            self._catch_up()
            self._since = self._first = self._end = start
        for part in states[len(states) - (end - start) :].split(MOST_TOKENS):
            if self._end + len(part) - self._first > _MOST_WAITING:
                self._catch_up()
            place = self._end - self._first
            self._waiting[place : place + len(part)] = part
            self._end += len(part)

    def guess(self, count: int) -> list[int]:
        logits = self._catch_up()
        return [] if logits is None else self._steps().guess(logits, count)


class HeadDrafter(Drafter):
    most = MOST_GUESSES

    def __init__(self, model: Any, recordings: Recordings) -> None:
        """Raises ValueError if the model has no head that can be read."""
        self._kept = recordings.for_drafters
        self._context: _Context = self._kept.pop(_Context, None) or _Context(model)
        # False once an interruption may have left its counts and its cache at odds.
        self._is_whole = True

    def listen(self, tokens: list[int], offset: int) -> Listener:
        self._context.begin(tokens, offset)
        return self._note

    @contextmanager
    def _changing(self) -> Iterator[_Context]:
        try:
            yield self._context
        except BaseException as error:
            self._is_whole &= isinstance(error, UnrecordableError)
            raise

    def _note(self, end: int, states: Tensor) -> None:
        # The next draft raises it again.
        with suppress(UnrecordableError), self._changing() as context:
            context.note(end, states)

    def propose(self, tokens: list[int], count: int) -> list[int]:
        with self._changing() as context:
            return context.guess(count)

    def close(self) -> None:
        if self._is_whole and self._context.is_small:
            self._kept[_Context] = self._context
