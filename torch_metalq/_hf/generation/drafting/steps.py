"""Steps that take a draft after the chosen token, and so have logits ready for later tokens.

The loop still chooses one token at a time from the model's own logits. While those are the guessed
tokens, the next logits are already there. So a draft changes neither greedy search nor the
distribution of samples, and every processor and criterion sees what it would without one.
"""

from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...._step.recorder import UnrecordableError
from ...._step.step import Step
from ..caches import context_length, rotary_switch
from ..recordings import Recordings
from ..report import note_drafts
from ..state import State
from ..steps import Steps
from .drafter import Drafter
from .pace import STEP_SIZES, Pace, Times, step_size

# By the step for one token, so that they last as long as its recording.
_step_times: WeakKeyDictionary[Step, Times] = WeakKeyDictionary()


@dataclass
class _Check:
    # [1, size, vocabulary]: after the chosen token, after each guess, and after any padding.
    logits: Tensor
    # The cache's length before it.
    held: int
    guesses: int
    # How many of its logits the loop has been given.
    used: int = 1


class DraftingSteps(Steps):
    """For one sequence."""

    # As in transformers' own loop for drafts, which gives a row of them.
    streamed_shape = (1, -1)

    def __init__(self, drafter: Drafter, tokens: list[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._drafter, self._pace = drafter, Pace(drafter.is_free)
        self._tokens = tokens
        # A step that crossed one would rotate its first tokens otherwise, or outrun a table.
        self._borders = [*filter(None, (rotary_switch(self._model), context_length(self._model)))]
        # For the tokens to come, whether or not a step checks them.
        self._guesses: deque[int] = deque()
        # The step for one token, and the one that checks drafts beside it.
        self._checking: tuple[Step, Step] | None = None
        self._check: _Check | None = None
        self._drafted = self._accepted = 0
        # Why no more is drafted.
        self._reason: str | None = None
        # The size of the step that is running, and its start; and when the last token arrived.
        self._timed: tuple[int, float] | None = None
        self._arrival = 0.0

    def _times(self) -> Times | None:
        """None while no draft could be checked."""
        if self._step is None or self._reason:
            return None
        return _step_times.setdefault(self._step, Times())

    def _best_guesses(self) -> int:
        if (state := self._state) is None or (times := self._times()) is None:
            return 0
        # Only a plain step makes the cache grow, since a fixed one may be full only for a draft.
        held, *positions = state.counts()
        position = max(positions, default=held)
        free = min([state.capacity - held, *(x - position for x in self._borders if x > position)])
        fitting = max((size for size in STEP_SIZES if size <= free), default=1)
        most = min(self._drafter.most, self._chooser.room - 1, fitting - 1)
        return self._pace.best_guesses(times, most)

    def _take_back(self) -> None:
        check, state, self._check = self._check, self._state, None
        if check and state:
            state.go_back(max(0, state.held - check.held - check.used))

    def note_tokens(self, tokens: list[int]) -> None:
        self._arrival = perf_counter()
        if self._timed and (times := self._times()):
            times.note(self._timed[0], self._arrival - self._timed[1])
        self._timed = None
        self._tokens += tokens
        is_right = bool(self._guesses) and self._guesses[0] == tokens[0]
        if self._guesses:
            self._pace.note_guess(is_right)
            self._guesses.popleft()
        if not is_right:
            self._guesses.clear()
        if self._check and is_right and self._check.used <= self._check.guesses:
            self._accepted += 1
        else:
            self._take_back()

    def run_ahead(self) -> None:
        if self._check is None and self._best_guesses() == 0:
            super().run_ahead()

    def _propose(self, count: int) -> None:
        start = perf_counter()
        self._drafter.follow(self._state)
        self._guesses = deque(self._drafter.propose(self._tokens, count))
        self._pace.note_draft(len(self._guesses), perf_counter() - start)

    def _checking_step(self, recordings: Recordings, state: State, single: Step) -> Step:
        """It is recorded at the first token, so that no reply stalls at its first draft."""
        if self._checking is None or self._checking[0] is not single:
            if not self._own_attention:
                raise UnrecordableError("its attention is of a kind that our kernel lacks")
            self._checking = single, recordings.chunk_step(self._model, state, every_token=True)
        return self._checking[1]

    def _checked(self, state: State, step: Step, guesses: list[int]) -> Tensor:
        size = step_size(len(guesses))
        # Once for all sizes, since widening a window binds every step again.
        state.reserve(size, STEP_SIZES[-1])
        self._check = _Check(state.replay(step, size).output, state.held, len(guesses))
        self._drafted += len(guesses)
        self._timed = size, perf_counter()
        state.load(torch.tensor([[self._tokens[-1], *guesses]], device="cpu"), tokens=size)
        return state.run(step, size)[:, 0]

    def _draft(self, state: State) -> Tensor | None:
        """The logits, if a step has checked a draft. Otherwise guesses are at most tried."""
        if self._reason or self._recordings is None or self._step is None:
            return None
        try:
            step = self._checking_step(self._recordings, state, self._step)
            if self._ahead is None and (wanted := self._best_guesses()):
                self._propose(wanted)
                return self._checked(state, step, [*self._guesses]) if self._guesses else None
            if not self._guesses and (count := self._pace.guesses_to_try()):
                self._propose(min(count, self._drafter.most))
        except UnrecordableError as reason:
            self._reason = str(reason)
        return None

    def _replayed(self, state: State, step: Step) -> Tensor:
        if (check := self._check) is not None:
            check.used += 1
            return check.logits[:, check.used - 1]
        self._note_step(state, step)
        if (logits := self._draft(state)) is not None:
            return logits
        self._timed = 1, perf_counter()
        return self._run(state, step)

    def next(self) -> Tensor:
        if self._ahead is not None and self._state is not None:
            self._timed = 1, self._arrival
            self._draft(self._state)
        return super().next()

    def _leave(self, goes_on: bool) -> None:
        self._take_back()
        self._timed = None
        super()._leave(goes_on)

    def close(self) -> None:
        if times := self._times():
            times.age()
        is_eager = self._get_recordings is None
        try:
            super().close()
        finally:
            self._drafter.close()
        reason = self._reason or ("its step is not replayed" if is_eager else None)
        note_drafts(self._model, self._drafted, self._accepted, reason)
