"""A call's prompt: as replayed chunks where it can be, and otherwise by the model's own code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from ..._device import device_for
from ..._plan.launch import power_of_two_from
from ..._step.recorder import UnrecordableError
from ..._step.step import Step
from .. import compat
from ..cache import QuantKVCache
from . import chunks
from .caches import cache_name, find_cache, has_recurrent_layers, held_tokens, rotary_switch
from .hidden import catching_hidden
from .inputs import Needs, is_plain, meaningful, prompt_capacity, step_inputs
from .priming import primed
from .recordings import Recordings, changing_models
from .report import note_prompt
from .state import MOST_TOKENS, Inputs, State

# A processor gives this for plain text too. It is then all zeros, and as good as absent.
_TOKEN_KINDS = "mm_token_type_ids"
# Each has a column for each token.
_BY_TOKEN = ("attention_mask", "position_ids", _TOKEN_KINDS)

# Is told how many of a prompt's positions are done, and how many there are.
Progress = Callable[[int, int], None]
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def showing_progress(progress: Progress) -> Iterator[None]:
    """For this thread's prompts of several chunks. Each chunk is then waited for."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


class Replaying(NamedTuple):
    """A state that has the cache, and the step that takes its next token."""

    state: State
    step: Step
    # Whether nobody else will see the cache, so that the state may serve a later call.
    is_reusable: bool


class Prompted(NamedTuple):
    # [batch, vocabulary], for the first new token.
    logits: Tensor
    # For the step after the prompt.
    arguments: dict[str, Any]
    replaying: Replaying | None = None


class Prompt:
    def __init__(
        self, model: Any, ids: Tensor, config: Any, arguments: dict[str, Any], needs: Needs
    ) -> None:
        """The arguments are those that `generate` gives its loop."""
        self._model, self._ids, self._config = model, ids, config
        self._arguments, self._needs, self._device = arguments, needs, model.device
        self._length = compat.prompt_length(config, arguments, ids.shape[1])
        self._most_eager = device_for(self._device).most_eager_tokens
        self._taken: State | None = None
        self._cached = self._held = held_tokens(self._cache, 0) if self._cache is not None else 0

    @property
    def _cache(self) -> Any:
        return find_cache(self._arguments)

    def _why_eager(self, recordings: Recordings) -> str | None:
        arguments, cache, count = self._arguments, self._cache, self._length - self._held
        for name, value in meaningful(arguments).items():
            if name not in (cache_name(arguments), *_BY_TOKEN) and not is_plain(value):
                return f"it comes with {name}"
        if (kinds := arguments.get(_TOKEN_KINDS)) is not None and kinds.any():
            return "some of its tokens stand for pictures"
        if cache is None:
            return "the model keeps its state in something other than a Cache"
        if not isinstance(cache, QuantKVCache) and (reason := compat.why_cache_is_unknown(cache)):
            return reason
        mask, layers = arguments.get("attention_mask"), cache.layers
        reasons = {
            "no layer of the model attends": (
                layers and not any(isinstance(layer, compat.CacheLayerMixin) for layer in layers)
            ),
            "its attention mask does not have one entry for each token": (
                self._ids.shape[1] not in (count, self._length)
                or (mask is not None and mask.dim() != 2)
            ),
            "its length changes the rotary embedding of all its tokens": (
                self._length > (rotary_switch(self._model) or self._length)
            ),
            "PyTorch's latent attention is faster at its length": (
                count > device_for(self._model.device).longest_latent_prompt
                and hasattr(self._model.config.get_text_config(), "kv_lora_rank")
            ),
            "the model's experts are streamed": recordings.streams_experts,
            "prefill_chunk_size was given": self._config.prefill_chunk_size is not None,
            f"it has no more than {self._most_eager} new tokens": count <= self._most_eager,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _eager_start(self) -> tuple[int, str | None]:
        """How far the model's own code must take the prompt before any replay can, and why."""
        cache, mask, end = self._cache, self._arguments.get("attention_mask"), self._held
        is_quantized = isinstance(cache, QuantKVCache)
        if mask is not None and (is_quantized or has_recurrent_layers(cache)):
            padded = (mask[:, end:] == 0).any(0).cpu().nonzero()
            end += int(padded[-1]) + 1 if len(padded) else 0
        if is_quantized and cache._lacks_statistics:
            # On SmolLM2 a long prompt's first chunk serves 8-bit keys as well as all of it does,
            # but leaves 4-bit keys 2.5 times as far from a float cache.
            if cache._settings.key_bits == 4:
                return self._length, "4-bit keys take their statistics from all of the first prompt"
            return end + MOST_TOKENS, "a QuantKVCache takes its statistics from the first tokens"
        kind = "a QuantKVCache" if is_quantized else "recurrent layers"
        return end, f"padding is not replayed with {kind}" if end > self._held else None

    def _prepared(self, start: int, end: int, is_first: bool) -> dict[str, Any]:
        """The model's arguments for the tokens at those positions."""
        given, later = dict(self._arguments), self._length - end
        for name in _BY_TOKEN:
            if (columns := given.get(name)) is not None:
                given[name] = columns[..., : columns.shape[-1] - later]
        prepared: dict[str, Any] = self._model.prepare_inputs_for_generation(
            self._ids[:, : self._ids.shape[1] - later],
            next_sequence_length=end - start,
            is_first_iteration=is_first,
            **given,
        )
        return prepared

    @contextmanager
    def _telling_listener(self, end: int) -> Iterator[None]:
        """Around the model's own code, which takes the prompt up to there."""
        if (listener := self._needs.listener) is None:
            yield
            return
        with changing_models(), catching_hidden(self._model) as caught:
            yield
        listener(end, torch.cat(caught))

    def _eagerly_up_to(self, end: int) -> Any:
        with self._telling_listener(end):
            outputs = self._model(**self._prepared(self._held, end, True), return_dict=True)
        self._held = end
        return outputs

    def _positions(self) -> Tensor | None:
        """Of the tokens that are left."""
        positions = self._arguments.get("position_ids")
        if positions is None:
            return None
        left: Tensor = positions[..., self._held - self._length :].to(self._device)
        return left

    def _inputs(self) -> Inputs:
        model, length, positions = self._model, self._length, self._positions()
        with torch.inference_mode(False):
            chosen = torch.zeros(2, len(self._ids), dtype=torch.int64, device=self._device)
        lengths = (self._held, length, self._needs.final_length)

        def inputs(is_first: bool) -> Inputs:
            prepared = self._prepared(length - 1, length, is_first)
            prepared.pop(_TOKEN_KINDS, None)
            found = step_inputs(prepared, self._arguments, chosen, *lengths)
            return found._replace(hidden=self._needs.hidden_kind(model))

        later = inputs(False)
        usual = GenerationMixin.prepare_inputs_for_generation
        if type(model).prepare_inputs_for_generation is not usual:
            first = inputs(True)
            given = (x for x in (first.positions, later.positions) if x is not None)
            is_moved = any(positions is None or not x.equal(positions[..., -1:]) for x in given)
            differing = {*first.constants} ^ {*later.constants}
            if is_moved or first.unread or any(value is not None for _, value in differing):
                raise UnrecordableError("the model prepares a prompt in a way of its own")
        if later.positions is None or positions is None:
            return later
        return later._replace(positions=positions[..., :1])

    def _take_over(self, recordings: Recordings, idle: State | None) -> tuple[Replaying, Step]:
        """With the step for chunks. If it raises, the cache is as it was."""
        model, inputs = self._model, self._inputs()
        capacity_for = partial(prompt_capacity, self._needs.final_length)
        is_reusable = not (self._held or self._needs.returns_cache)
        is_reusable = is_reusable and type(inputs.cache) is DynamicCache
        with ExitStack() as stack:
            if is_reusable and idle and idle.could_serve(inputs, capacity_for(self._length)):
                state = idle
                state.restart(inputs, capacity_for)
            else:
                if idle:
                    idle.release()
                if not self._held:
                    shapes = recordings.cache_shapes(model, inputs)
                    stack.enter_context(primed(inputs.cache, shapes, len(self._ids)))
                state = State(inputs, True, capacity_for)
            # First, since a model's prompt may leave something on it that its steps need.
            step = recordings.chunk_step(model, state)
            replaying = Replaying(state, recordings.token_step(model, state), is_reusable)
        self._arguments[inputs.cache_name] = state.inputs.cache
        state.listener = self._needs.listener
        return replaying, step

    def _cut(self, state: State, step: Step) -> list[chunks.Chunk]:
        count, device = self._length - state.held, device_for(self._device)
        widest = min(chunks.widest_chunk(len(self._ids)), step.most_tokens)
        # Up to a size that padding may reach.
        state.reserve(count, min(widest, power_of_two_from(count)))
        # The CPU is bound by arithmetic, and binds a step for a new size quickly.
        spare = state.capacity - self._length if device.is_gpu and step.takes_padding else None
        reach, ends_alone = device.chunk_reach, step.has_idle_layers
        return chunks.narrowing_cut(count, widest, spare, state.held, reach, ends_alone)

    def _replay(self, replaying: Replaying, step: Step) -> Tensor:
        state, device = replaying.state, device_for(self._device)
        ids = self._ids[:, self._held - self._length :].to(device.torch)
        positions, first, plan = self._positions(), self._held, self._cut(state, step)
        progress = _progress.get() if ids.shape[1] > chunks.widest_chunk(len(ids)) else None
        for tokens, size in plan:
            columns = slice(self._held - first, self._held - first + tokens)
            own = None if positions is None else positions[..., columns]
            if size == 1:
                state.inputs.chosen[0] = ids[:, columns.start]
                state.set_positions(own)
            else:
                state.load(ids[:, columns], own, size)
            try:
                if self._held + tokens < self._length and size > 1:
                    state.advance(step, size)
                else:
                    logits = state.run(replaying.step if size == 1 else step, size)
            finally:
                self._held = min(state.held, self._held + tokens)
            if size > tokens:
                state.go_back(size - tokens)
            if progress:
                device.synchronize()
                progress(self._held, self._length)
        state.set_positions(None if positions is None else positions[..., -1:] + 1)
        state.drop_if_large(step)
        return logits

    def _replayed(self, recordings: Recordings, idle: State | None) -> Prompted:
        """Raises UnrecordableError, perhaps after the model's own code has taken some tokens."""
        if reason := self._why_eager(recordings):
            raise UnrecordableError(reason)
        start, reason = self._eager_start()
        if reason and self._length - start <= self._most_eager:
            raise UnrecordableError(reason)
        if reason:
            if not recordings.takes_pieces(self._model):
                raise UnrecordableError("its recurrent layers start afresh at each piece of it")
            self._eagerly_up_to(start)
        replaying, step = self._take_over(recordings, idle)
        self._taken = replaying.state
        try:
            logits = self._replay(replaying, step)
        except BaseException:
            self.hand_back()
            raise
        note_prompt(self._model, self._cached, self._length - start, reason)
        arguments = compat.next_arguments(self._model, compat.ModelOutput(), self._arguments)
        return Prompted(logits, arguments, replaying)

    def hand_back(self) -> None:
        """Gives the caller's cache its contents, unless steps have taken the state over."""
        state, self._taken = self._taken, None
        if state is not None:
            state.finish(self._held)

    def hand_on(self) -> None:
        """Steps have taken the state over."""
        self._taken = None

    def run(self, recordings: Recordings | None) -> Prompted:
        model, arguments = self._model, self._arguments
        if recordings is not None:
            idle = recordings.take_idle_state()
            try:
                return self._replayed(recordings, idle)
            except UnrecordableError as reason:
                note_prompt(model, self._cached, 0, str(reason))
            if idle:
                idle.release()
            del idle
            recordings.before_prompt(model, len(self._ids), self._length, arguments)
        if self._held == self._cached:
            with self._telling_listener(self._length):
                outputs = compat.prefill(model, self._ids, self._config, arguments)
        else:
            outputs = self._eagerly_up_to(self._length)
        logits = outputs.logits[:, -1].clone()
        return Prompted(logits, compat.next_arguments(model, outputs, arguments))
