"""A smaller model with the same vocabulary, whose own recorded steps make the guesses."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ...._device import device_for
from ...._step.recorder import UnrecordableError
from ...._step.step import Step
from .. import chunks
from ..caches import context_length, shared_length
from ..choosing import Chooser
from ..inputs import PLAINLY, Needs
from ..prompt import Prompt
from ..recordings import Recordings, recordings_for
from ..report import explain, keeping_report, note_eager
from ..state import MOST_TOKENS, State
from ..steps import Steps
from .drafter import Drafter, greedy_guesses
from .pace import STEP_SIZES


class Opened(NamedTuple):
    recordings: Recordings
    state: State
    step: Step


def _open(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **arguments: Any,
) -> Opened:
    """In place of a decoding loop, so that `generate` makes the cache and the first inputs."""
    config, recordings = generation_config, recordings_for(model, generation_config)
    chooser = Chooser(input_ids, LogitsProcessorList(), stopping_criteria, config)
    needs = Needs(input_ids.shape[1] + chooser.room, returns_cache=False, calls_back=False)
    note_eager(model, "it has not taken a step")
    logits, arguments, replaying = Prompt(model, input_ids, config, arguments, needs).run(
        recordings
    )
    steps = Steps(model, model, arguments, chooser, partial(recordings_for, model, config), needs)
    if replaying:
        steps.go_on(recordings, replaying)
    chooser.choose(logits)
    if (found := steps.free_replay()) is None:
        raise UnrecordableError(explain(model).reason or "its step changes with the position")
    return Opened(*found)


def open_replay(model: Any, tokens: list[int], final_length: int) -> Opened:
    """A state that holds those tokens, on which the caller takes steps. It releases that too."""
    ids = torch.tensor([tokens], device=model.device)
    given = PLAINLY | {"max_new_tokens": final_length - len(tokens), "pad_token_id": 0}
    given |= {"attention_mask": torch.ones_like(ids), "cache_implementation": None}
    # It may be the very model that it drafts for.
    with keeping_report(model):
        opened: Opened = model.generate(ids, **given, custom_generate=_open)
    return opened


class ModelDrafter(Drafter):
    def __init__(self, model: Any, final_length: int) -> None:
        self._model = model
        self._opened: Opened | None = None
        self.most = int(model.generation_config.num_assistant_tokens or STEP_SIZES[-1])
        self._final_length = min(final_length, context_length(model) or final_length)
        # The guesses that its cache holds after the sequence of the last call.
        self._held_guesses: list[int] = []

    def _catch_up(self, opened: Opened, tokens: list[int]) -> Tensor:
        """Gives the logits after the last of them."""
        recordings, state, step = opened
        held = self._held_guesses
        later = tokens[state.held - len(held) : -1]
        if wrong := len(held) - shared_length(held, later):
            state.go_back(wrong)
        self._held_guesses = []
        reach = device_for(self._model.device).chunk_reach
        while True:
            # Powers of two, since each size has kernels of its own.
            size = min(MOST_TOKENS, 1 << (len(tokens) - state.held).bit_length() - 1)
            size = chunks.narrowing_cut(size, MOST_TOKENS, None, state.held, reach)[0].size
            chunk_step = recordings.chunk_step(self._model, state) if size > 1 else step
            size = min(size, chunk_step.most_tokens)
            if size == 1:
                state.inputs.chosen[0].fill_(tokens[state.held])
            else:
                state.load(torch.tensor([tokens[state.held : state.held + size]], device="cpu"))
            logits = state.run(chunk_step, size)
            if state.held == len(tokens):
                return logits

    def _guess(self, opened: Opened, logits: Tensor, count: int) -> list[int]:
        _, state, step = opened
        recurrent = state.recurrent_tensors() if count > 1 else []
        saved = [tensor.clone() for tensor in recurrent]
        found = greedy_guesses(logits, state.inputs.chosen, count, partial(state.run, step))
        self._held_guesses = found[:-1]
        if saved:
            # There is no state for each of the guesses, so none of them is kept.
            for tensor, before in zip(recurrent, saved, strict=True):
                tensor.copy_(before)
            state.go_back(count - 1)
            self._held_guesses = []
        return found

    def propose(self, tokens: list[int], count: int) -> list[int]:
        # After `inputs_embeds` there may be no tokens yet to make its prompt of.
        if (count := min(count, self._final_length - len(tokens))) < 1 or len(tokens) < 2:
            return []
        try:
            if self._opened is None:
                self._opened = open_replay(self._model, tokens[:-1], self._final_length)
                # A sliding window must keep what a whole draft pushes out of it.
                self._opened.state.reserve(1, STEP_SIZES[-1])
            return self._guess(self._opened, self._catch_up(self._opened, tokens), count)
        except UnrecordableError as reason:
            raise UnrecordableError(f"the draft model cannot be replayed: {reason}") from None

    def close(self) -> None:
        if self._opened:
            self._opened.state.release()
            self._opened = None
