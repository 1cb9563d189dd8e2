"""From each chosen token to the logits of the next: by a replay where it can be, else eagerly."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from ..._step.recorder import UnrecordableError
from ..._step.step import Step
from .. import compat
from ..cache import QuantKVCache
from .caches import before_any_use, cache_name, find_cache, held_tokens
from .choosing import Chooser
from .float_cache import ForeignAttentionError
from .inputs import Needs, next_capacity, next_power, step_inputs
from .prompt import Replaying
from .recordings import Recordings
from .report import note_step
from .state import Inputs, State
from .trial import Trial


class Steps:
    # Of the tokens that a streamer gets.
    streamed_shape: tuple[int, ...] = (-1,)

    def __init__(
        self,
        model: Any,
        forward: Callable[..., Any],
        arguments: dict[str, Any],
        chooser: Chooser,
        get_recordings: Callable[[], Recordings] | None,
        needs: Needs,
    ) -> None:
        """`arguments` are those for the step after the prompt. Eager with no `get_recordings`."""
        self._model, self._forward, self._arguments = model, forward, arguments
        self._chooser, self._get_recordings, self._needs = chooser, get_recordings, needs
        # While steps are replayed, these three are set.
        self._recordings: Recordings | None = None
        self._state: State | None = None
        self._step: Step | None = None
        self._own_attention, self._is_reusable = True, False
        # The cache's length and the sequences', when replays began.
        self._first_held = self._first_length = 0
        # The logits of a step that has run before it was asked for.
        self._ahead: Tensor | None = None
        self._forgetting_at = compat.length_that_drops_the_cache(model)

    @property
    def cache(self) -> Any:
        return self._arguments.get(cache_name(self._arguments))

    def _prepared(self) -> dict[str, Any]:
        arguments = self._arguments
        prepare = partial(
            self._model.prepare_inputs_for_generation, self._chooser.sequences, **arguments
        )
        prepared: dict[str, Any] = prepare(
            next_sequence_length=1 if arguments["use_cache"] else None
        )
        is_at_switch = self._chooser.length - 1 == self._forgetting_at
        if is_at_switch and prepared.get(cache_name(arguments)) is None:
            # In transformers 5.17 Phi-3 drops its cache here, but still takes just one token.
            prepared = prepare(next_sequence_length=None)
        return prepared

    def _inputs(self, cache: Any) -> Inputs:
        held = held_tokens(cache, self._chooser.length - 1)
        lengths = (held, held + 1, self._needs.final_length)
        inputs = step_inputs(self._prepared(), self._arguments, self._chooser.chosen, *lengths)
        return inputs._replace(hidden=self._needs.hidden_kind(self._model), apart=self._needs.apart)

    def _adopt(self, recordings: Recordings, state: State, step: Step, length: int) -> None:
        """`length` is the sequences' when the step takes its first token."""
        self._first_held, self._first_length = state.held, length
        state.listener = self._needs.listener
        self._recordings, self._state, self._step = recordings, state, step

    def _begin(self, recordings: Recordings, inputs: Inputs, may_record: bool) -> None:
        own, fixed = self._own_attention, None
        capacity_for = partial(next_capacity, self._needs.final_length) if own else next_power
        state = State(inputs, own, capacity_for)
        if not own:
            fixed = state.floats.capacity_for(state.held + 1)
        make = Trial(self._model, inputs, fixed).run if may_record else None
        if step := recordings.find((state.kind, fixed), state.counts, make):
            self._adopt(recordings, state, step, self._chooser.length)
            state.reserve()

    def go_on(self, recordings: Recordings, replaying: Replaying) -> None:
        """From a prompt that was replayed, before its token is chosen."""
        state, step, self._is_reusable = replaying
        self._adopt(recordings, state, step, self._chooser.length + 1)
        if state.inputs.chosen.device == self._chooser.chosen.device:
            self._chooser.chosen = state.inputs.chosen

    def _enter(self, may_record: bool) -> None:
        """Take the cache over for replays, or else say why not."""
        if self._get_recordings is None or self._chooser.length - 1 == self._forgetting_at:
            return
        try:
            if (cache := find_cache(self._arguments)) is None:
                raise UnrecordableError("it keeps its state in something other than a Cache")
            inputs = self._inputs(cache)
            # Only now, since the prompt may have left something on the model for its steps.
            recordings = self._get_recordings()
            try:
                self._begin(recordings, inputs, may_record)
            except ForeignAttentionError:
                if isinstance(cache, QuantKVCache) or not compat.supports_static_cache(self._model):
                    raise
                self._own_attention = False
                self._begin(recordings, inputs, may_record)
        except UnrecordableError as reason:
            self._stay_eager(str(reason))

    def _stay_eager(self, reason: str) -> None:
        self._leave(goes_on=True)
        self._get_recordings = None
        note_step(self._model, reason=reason)

    def _leave(self, goes_on: bool) -> None:
        """Hand the cache back, without any step that ran ahead."""
        if (state := self._state) is None:
            return
        held, is_ahead, state.listener = state.held, self._ahead is not None, None
        if goes_on:
            held -= is_ahead
        elif state.stepping.can_go_back:
            held = min(held, self._first_held + max(0, self._chooser.length - self._first_length))
        if self._is_reusable and self._recordings and not goes_on:
            self._recordings.keep_idle_state(state)
        # In the middle of a call, a step that ran ahead may still be using its arena.
        elif not (goes_on and is_ahead):
            state.release()
        if goes_on or self._needs.returns_cache:
            state.finish(held)
        self._recordings, self._state, self._step, self._ahead = None, None, None, None
        self._is_reusable = False
        for _ in range(held - self._first_held if goes_on else 0):
            self._arguments = compat.next_arguments(
                self._model, compat.ModelOutput(), self._arguments
            )

    def close(self) -> None:
        self._leave(goes_on=False)

    def calling_back(self) -> AbstractContextManager[None]:
        """Around code of the caller's, which gets its cache back as soon as it uses that."""
        if self._state is None or not (self._needs.calls_back and self._needs.returns_cache):
            return nullcontext()
        hand_back = partial(self._stay_eager, "its cache was used during the call")
        return before_any_use(self.cache, hand_back)

    def _still_holds(self, state: State, step: Step) -> bool:
        """Whether the recording is right for the next step."""
        return (
            self._chooser.length - 1 != self._forgetting_at
            and (self._own_attention or state.held < state.capacity)
            and (step.guards is None or step.guards.hold(state.counts()))
        )

    def _note_step(self, state: State, step: Step) -> None:
        if state.held == self._first_held:
            replay = state.replay(step)
            note_step(self._model, replay.launches, replay.leftovers)

    def _run(self, state: State, step: Step) -> Tensor:
        if state.inputs.chosen is not self._chooser.chosen:
            state.inputs.chosen.copy_(self._chooser.chosen)
        self._note_step(state, step)
        return state.run(step)

    def free_replay(self) -> tuple[Recordings, State, Step] | None:
        """For a caller that takes the steps by itself, if one recording serves every position."""
        if self._state is None:
            self._enter(may_record=True)
        if not (self._recordings and self._state and self._step):
            return None
        is_steady = self._own_attention and self._step.guards is None
        return (self._recordings, self._state, self._step) if is_steady else None

    def note_tokens(self, tokens: list[int]) -> None:
        """Is told of each step's chosen tokens, as soon as the host has them."""

    def run_ahead(self) -> None:
        """Start the next step before it is known to be wanted, if that is quick and safe."""
        if self._state is None:
            self._enter(may_record=False)
        state, step = self._state, self._step
        if state is None or step is None or state.held == state.capacity:
            return
        may_be_undone = self._needs.returns_cache or self._needs.calls_back
        if (state.stepping.can_go_back or not may_be_undone) and self._still_holds(state, step):
            self._ahead = self._run(state, step)

    def _replayed(self, state: State, step: Step) -> Tensor:
        return self._run(state, step)

    def next(self) -> Tensor:
        """`[batch, vocabulary]`, which lasts until the next step."""
        recordings = self._recordings
        if self._needs.calls_back and recordings and not recordings.are_current(self._model):
            self._stay_eager("the model was changed during the call")
        if (ahead := self._ahead) is not None:
            self._ahead = None
            return ahead
        if self._state and self._step and not self._still_holds(self._state, self._step):
            self._leave(goes_on=True)
        if self._state is None:
            self._enter(may_record=True)
        if self._state and self._step:
            return self._replayed(self._state, self._step)

        outputs = self._forward(**self._prepared(), return_dict=True)
        self._arguments = compat.next_arguments(self._model, outputs, self._arguments)
        logits: Tensor = outputs.logits[:, -1]
        return logits
