"""Gemma 4's assistant, which has no cache of its own, and attends to its model's."""

from collections import deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...._ops.choosing import choose
from ...._step.recorder import UnrecordableError, record
from ...._step.step import Replay, Step
from ...._step.tape import Tape
from ...attention import HeldAttention, Settings, own_attention, serving
from ...cache.models import sharing_modes
from ..hidden import Listener
from ..recordings import Recordings
from ..state import State
from ..trial import Trial, distance
from .drafter import Drafter
from .pace import MOST_GUESSES, STEP_SIZES

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


def is_assistant_of_gemma4(assistant: Any) -> bool:
    return assistant is not None and assistant.config.model_type in _ASSISTANTS


def _lenders(model: Any) -> dict[str, int]:
    """For each type of layer, the model's last that stores keys and values."""
    config = model.config.get_text_config()
    layers = enumerate(zip(config.layer_types, sharing_modes(config), strict=True))
    return {kind: index for index, (kind, mode) in layers if mode != "reuse"}


def _check_pair(model: Any, assistant: Any) -> None:
    config, own = model.config.get_text_config(), assistant.model.config
    if not config.model_type.startswith("gemma"):
        raise ValueError(f"Gemma 4's assistant cannot draft for a {config.model_type} model")
    sizes = {"hidden states": (assistant.config.backbone_hidden_size, config.hidden_size)}
    lenders = _lenders(model)
    for index, kind in enumerate(own.layer_types):
        theirs = config.per_layer_config[lenders[kind]].head_dim if kind in lenders else 0
        sizes[f"{kind} heads"] = own.per_layer_config[index].head_dim, theirs
    for what, (wanted, found) in sizes.items():
        if wanted != found:
            raise ValueError(
                f"this assistant is for another size of Gemma 4: it takes {what} of {wanted} "
                f"values, and the model's have {found}"
            )
    if assistant.device != model.device:
        raise ValueError(
            f"the assistant reads the model's cache, so it must be on {model.device} too, "
            f"but is on {assistant.device}"
        )


class _Borrowing:
    """Serves each of the assistant's attention calls from the model's cache."""

    def __init__(self, attend: HeldAttention, lenders: dict[str, int], dtype: torch.dtype) -> None:
        self._attend, self._lenders, self._dtype = attend, lenders, dtype

    def note_mask(self, mask: Any, settings: Settings) -> None:
        """It is given its masks, and makes none."""

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor:
        layer = self._lenders[module.layer_type]
        return self._attend(layer, query.to(self._dtype), settings).to(query.dtype)


class _Guessing(nn.Module):
    """The assistant's own `forward` makes masks for float keys, and reads a value on the host."""

    def __init__(self, model: Any, assistant: Any) -> None:
        super().__init__()
        self.assistant, self.table = assistant, model.get_input_embeddings()
        self.config, self.device = assistant.model.config, model.device
        self._lenders, self._dtype = _lenders(model), model.dtype

    def is_backend_compatible(self) -> bool:
        return True

    def blanks(self) -> list[Tensor]:
        """For `chosen` and `hidden`."""
        with torch.inference_mode(False), torch.device(self.device):
            size = self.assistant.config.backbone_hidden_size
            hidden = torch.zeros(1, 1, size, dtype=self.assistant.dtype)
            return [torch.zeros(2, 1, dtype=torch.int64), hidden]

    def _choose(self, last: Tensor, chosen: Tensor) -> None:
        assistant, config = self.assistant, self.assistant.config
        if not (config.use_ordered_embeddings and config.tie_word_embeddings):
            choose(assistant.lm_head(last), chosen)
            return
        # The table is most of a small assistant, so only the likeliest clusters' rows are read.
        clusters = assistant.masked_embedding
        best = clusters.centroids(last)[0].topk(config.centroid_intermediate_top_k).indices
        members = clusters.token_ordering.view(config.num_centroids, -1)
        tokens = members.index_select(0, best).flatten().long()
        choose(last @ assistant.model.embed_tokens(tokens).T, chosen)
        chosen[0] = tokens.index_select(0, chosen[0])

    def forward(self, state: State, chosen: Tensor, hidden: Tensor) -> Tensor:
        """From a token and the state before it to the next of each, in place, at one position."""
        assistant, kinds = self.assistant, self.config.layer_types
        joined = torch.cat([self.table(chosen[:1]).to(hidden.dtype), hidden], dim=-1)
        with serving(_Borrowing(state.held_attention(), self._lenders, self._dtype)):
            last = assistant.model(
                inputs_embeds=assistant.pre_projection(joined),
                attention_mask=dict.fromkeys(kinds),
                position_ids=state.next_positions(),
                # Its layers only pass these on to the attention function.
                shared_kv_states=dict.fromkeys(kinds, (hidden, hidden)),
                use_cache=False,
            ).last_hidden_state[0]
        self._choose(last, chosen)
        return hidden.copy_(assistant.post_projection(last))[0]


class _AssistantTrial(Trial):
    """Its step has two tensors of its own after the state's, and gives the next hidden state."""

    _SUBJECT, _ALTERNATIVE = "assistant's step", "no drafts"

    def _own(self, token: int) -> list[Tensor]:
        chosen, hidden = self._model.blanks()
        chosen[0] = token
        return [chosen, hidden.fill_(1)]

    def _record_step(self, later: int, tokens: int = 1, every_token: bool = False) -> Tape:
        with self._state(self._small_inputs(later)) as state:
            tensors, own = state.tensors(), self._own(0)
            return record(partial(self._model, state, *own), tensors + own, known=tensors[0])

    def _eager_logits(self, token: int) -> Tensor:
        with self._state(self._small_inputs()) as state, own_attention(self._model.config):
            hidden: Tensor = self._model(state, *self._own(token))
        return hidden.cpu().float()

    def _error(self, step: Step, token: int) -> float:
        with self._state(self._small_inputs()) as state:
            replay = step.bind(state.tensors() + self._own(token))
            replay.run()
            return distance(replay.output.cpu().float(), self._eager_logits(token))


class AssistantDrafter(Drafter):
    def __init__(self, model: Any, assistant: Any, recordings: Recordings) -> None:
        """Raises ValueError if the two do not go together."""
        _check_pair(model, assistant)
        self.most = int(assistant.generation_config.num_assistant_tokens or MOST_GUESSES)
        kept = recordings.for_drafters.get(_Guessing)
        if kept is None or kept[0].assistant is not assistant or not kept[1].carry_over(kept[0]):
            guessing = _Guessing(model, assistant)
            kept = recordings.for_drafters[_Guessing] = guessing, Recordings(guessing)
        self._guessing: _Guessing = kept[0]
        self._recordings: Recordings = kept[1]
        self._own, self._offset = self._guessing.blanks(), 0
        self._state: State | None = None
        # The step on that state, with the tensors that it is bound to.
        self._bound: tuple[Step, Replay, list[Tensor]] | None = None
        # The last states of the two latest steps, since one may have run ahead, and where they end.
        self._latest: deque[tuple[int, Tensor]] = deque(maxlen=2)

    def listen(self, tokens: list[int], offset: int) -> Listener:
        self._offset = offset
        return self._note

    def _note(self, end: int, states: Tensor) -> None:
        self._latest.appendleft((end, states[-STEP_SIZES[-1] :].clone()))

    def follow(self, state: State | None) -> None:
        self._state = state

    def _replay(self, state: State) -> Replay:
        tensors = state.tensors() + self._own
        if self._bound is None or list(map(id, tensors)) != list(map(id, self._bound[2])):
            self._release()
            if reason := self._recordings.obstacle:
                raise UnrecordableError(reason)
            trial = _AssistantTrial(self._guessing, state.inputs, None)
            step = self._recordings.find(state.kind, state.counts, trial.run)
            assert step is not None
            self._bound = step, step.bind(tensors), tensors
        return self._bound[1]

    def _release(self) -> None:
        if self._bound is not None:
            (step, replay, _), self._bound = self._bound, None
            step.release(replay.workspace)

    def propose(self, tokens: list[int], count: int) -> list[int]:
        state, held = self._state, self._offset + len(tokens) - 1
        before = [x[held - 1 - end] for end, x in self._latest if end - len(x) < held <= end]
        if state is None or not before:
            return []
        try:
            replay = self._replay(state)
        except UnrecordableError as reason:
            raise UnrecordableError(f"the assistant cannot be replayed: {reason}") from None
        (chosen, hidden), ahead = self._own, state.held - held
        chosen[0].fill_(tokens[-1])
        hidden.copy_(before[0])
        guesses = chosen.new_empty(count)
        with state.as_before(ahead):
            for place in range(count):
                replay.run()
                guesses[place] = chosen[0, 0]
        found: list[int] = guesses.tolist()
        return found

    def close(self) -> None:
        self._release()
        self._state = None
        self._latest.clear()
