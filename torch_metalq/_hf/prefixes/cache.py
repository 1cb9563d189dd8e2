"""Keeps the caches of earlier calls, and starts each new call from the one that saves the most."""

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin

from ..._base.amounts import parse_size
from ..._step.watch import Watch
from ..generation.caches import (
    cache_argument,
    held_tokens,
    rescales_with_length,
    rotary_switch,
    shared_length,
)
from ..generation.continuing import continues_from_cache
from ..generation.inputs import PLAINLY, STRAYS
from ..generation.loop import may_change_the_model
from ..generation.model import has_own_loop
from ..generation.recordings import may_hide_changes
from ..generation.report import explain, note_reuse
from ..generation.trial import config_of
from . import checkpoints
from .checkpoints import Checkpoint
from .checksum import checksum

# A chat template may later rewrite the last few tokens of a prompt, so a checkpoint comes earlier.
_MARGIN = 32
_MOST_CHECKPOINTS = 4
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "cache_implementation")
# With any of these the cache would not end as that of one sequence, or the prompt's pass is wanted.
_SEVERAL = ("num_beams", "num_return_sequences")
_WHOLE_PROMPT = ("output_attentions", "output_hidden_states", "token_healing")
_DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


@dataclass(eq=False)
class _Entry:
    # Those whose keys the cache holds. The first `prompt_length` were the prompt.
    ids: list[int]
    cache: Any
    prompt_length: int = 0
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    # Of its cache, for as long as it is kept.
    nbytes: int = 0

    def start_for(self, shared: int) -> int:
        """The most of so many first tokens that its cache can go back to."""
        if shared in (0, len(self.ids)):
            return shared
        if not checkpoints.is_known(self.cache):
            return 0
        if checkpoints.can_cut(self.cache, shared):
            return shared
        return max((length for length in self.checkpoints if length <= shared), default=0)

    def cut_to(self, length: int, in_place: bool) -> "_Entry":
        cache = self.cache if in_place else copy.deepcopy(self.cache)
        if length < len(self.ids):
            checkpoints.go_back(cache, length, self.checkpoints.get(length))
        earlier = {at: checkpoint for at, checkpoint in self.checkpoints.items() if at <= length}
        return _Entry(self.ids[:length], cache, checkpoints=earlier)

    def drop_checkpoint(self) -> None:
        """The one that saves least over the one before it, and the latest only if it is alone."""
        gaps = [(at - before, at) for before, at in pairwise([0, *sorted(self.checkpoints)])]
        del self.checkpoints[min(gaps[:-1] or gaps)[1]]

    def add_checkpoint(self) -> None:
        if len(self.ids) not in self.checkpoints:
            self.checkpoints[len(self.ids)] = Checkpoint.of(self.cache)
        if len(self.checkpoints) > _MOST_CHECKPOINTS:
            self.drop_checkpoint()


def _callbacks(settings: Mapping[str, Any]) -> list[Any]:
    lists = (settings.get(name) or () for name in ("logits_processor", "stopping_criteria"))
    others = (settings.get(name) for name in ("streamer", "prefix_allowed_tokens_fn"))
    return [*(each for found in lists for each in found), *filter(None, others)]


class PrefixCache:
    """Generates as `model.generate` does, but computes only what no earlier prompt began with.

    It keeps the keys and values of earlier calls, up to `max_bytes`, which may be a size such as
    "2GB". `make_cache` gives each empty cache, as `lambda: QuantKVCache(model)` would. All is
    forgotten when the model changes. `explain(model).cached_tokens` says how much a call reused.
    """

    # Whether each call takes the place of the one before it, whose cache then stays at any size.
    _is_one_conversation = False
    _most_entries = sys.maxsize
    # A start that is shorter than this is computed again.
    _least_reused = 1

    def __init__(
        self,
        model: Any,
        max_bytes: int | str = "2GB",
        *,
        make_cache: Callable[[], Any] | None = None,
    ) -> None:
        if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
            raise TypeError(f"PrefixCache needs a model that generates, got {type(model).__name__}")
        if make_cache is not None and (isinstance(make_cache, Cache) or not callable(make_cache)):
            raise TypeError(f"make_cache must be a function, got {type(make_cache).__name__}")
        self._model: Any = model
        self._make_cache = make_cache
        self._max_bytes = parse_size(max_bytes, "max_bytes")
        # From the least recently used on.
        self._entries: list[_Entry] = []
        self._lock = threading.RLock()
        # What the model was like when they were made.
        self._watch: Watch | None = None
        self._facts: object = None
        self._takes_pieces = continues_from_cache(model)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        with self._lock:
            # Entries that began alike share checkpoints.
            kept = {id(x): x.nbytes for entry in self._entries for x in entry.checkpoints.values()}
            return sum(kept.values()) + sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        """Forgets every prompt, and frees the memory."""
        with self._lock:
            self._entries, self._watch, self._facts = [], None, None

    def generate(self, input_ids: Tensor, **settings: Any) -> Any:
        """Takes and gives what `model.generate` does, but neither takes nor gives a cache."""
        if taken := [name for name in _CACHE_ARGUMENTS if settings.get(name) is not None]:
            raise ValueError(f"a PrefixCache chooses the cache, so {taken[0]} cannot be given")
        if not isinstance(input_ids, Tensor):
            raise TypeError(f"input_ids must be a tensor, got {type(input_ids).__name__}")
        if self._is_plain(input_ids, settings):
            output, _ = self._generate(input_ids, settings)
        else:
            given = settings | self._with(self._new_cache()) | {"return_dict_in_generate": True}
            output = self._model.generate(input_ids=input_ids, **given)
        if not self._setting(settings, "return_dict_in_generate"):
            return output.sequences
        return type(output)(**{k: v for k, v in output.items() if k not in _CACHE_ARGUMENTS})

    def _setting(self, settings: Mapping[str, Any], name: str) -> Any:
        configs = (settings.get("generation_config"), self._model.generation_config)
        found = (settings.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in found if value is not None), None)

    def _implies_padding(self, ids: Tensor, settings: Mapping[str, Any]) -> bool:
        """With no mask, `generate` hides the padding token, unless that also ends a text."""
        pad, ends = (self._setting(settings, f"{name}_token_id") for name in ("pad", "eos"))
        if pad is None or (ends is not None and pad in torch.as_tensor(ends)):
            return False
        return pad in ids

    def _must_start_afresh(self, length: int, settings: Mapping[str, Any]) -> bool:
        model = self._model
        # transformers' own loop for drafts would run the cached tokens a second time.
        if any(self._setting(settings, name) for name in _DRAFTING) and not has_own_loop(model):
            return True
        return rescales_with_length(model) and length > (rotary_switch(model) or length)

    def _is_plain(self, ids: Tensor, settings: Mapping[str, Any]) -> bool:
        """Whether the ids alone decide what the call leaves in its cache."""
        usual = {*inspect.signature(GenerationMixin.generate).parameters, *STRAYS}
        others = {k: v for k, v in settings.items() if v is not None and k not in usual}
        mask, kinds = others.pop("attention_mask", None), others.pop("mm_token_type_ids", None)
        return (
            ids.dim() == 2
            and len(ids) == 1
            and others.keys() <= vars(GenerationConfig()).keys()
            and (mask is None or (mask.shape == ids.shape and bool(mask.all())))
            and (mask is not None or not self._implies_padding(ids, settings))
            and (kinds is None or not kinds.any())
            and all(self._setting(settings, name) in (None, 1) for name in _SEVERAL)
            and not any(self._setting(settings, name) for name in _WHOLE_PROMPT)
            and self._setting(settings, "use_cache") is not False
            and not self._model.config.is_encoder_decoder
            and not getattr(
                getattr(self._model, "active_peft_config", None), "is_prompt_learning", 0
            )
            and not may_hide_changes(self._model)
        )

    def _new_cache(self) -> Any:
        return self._make_cache() if self._make_cache else None

    def _with(self, cache: Any) -> dict[str, Any]:
        """A cache that the generation config names would be sized for one call."""
        return {"cache_implementation": None} | ({} if cache is None else {cache_argument(): cache})

    def _present_facts(self) -> object:
        kind = self._model.device.type
        return (
            checksum(self._model),
            torch.is_autocast_enabled(kind),
            torch.get_autocast_dtype(kind),
        )

    def _forget_if_changed(self) -> bool:
        facts = self._present_facts()
        is_same = self._watch and facts == self._facts and self._watch.is_unchanged(self._model)
        if not is_same:
            self._entries, self._watch, self._facts = [], Watch(self._model, config_of), facts
        return not is_same

    def _take(self, ids: list[int], least: int) -> tuple[_Entry | None, int]:
        """One cut to the longest start of at least `least`; and the most tokens that any shares."""
        # Keys from the two sides of this do not go together.
        switch = rotary_switch(self._model) or 0
        alike = [e for e in self._entries if (len(e.ids) > switch) == (len(ids) > switch)]
        # The last token is always computed, for its logits.
        shared = {entry: shared_length(entry.ids, ids[:-1]) for entry in reversed(alike)}
        starts = {entry: entry.start_for(count) for entry, count in shared.items()}
        best, most = max(starts, key=starts.__getitem__, default=None), max([0, *shared.values()])
        # What follows on from a prompt is the same conversation, which has no use for the old end.
        for entry, count in shared.items():
            if count and count >= entry.prompt_length - min(_MARGIN, entry.prompt_length // 4):
                self._entries.remove(entry)
        if self._is_one_conversation:
            self._entries.clear()
        if best is None or starts[best] < least or starts[best] <= switch < len(ids):
            return None, most
        return best.cut_to(starts[best], in_place=best not in self._entries), most

    def _keep(self, entry: _Entry) -> None:
        self._entries.append(entry)
        own = entry.nbytes = checkpoints.cache_bytes(entry.cache)
        if own > self._max_bytes and not self._is_one_conversation:
            self._entries.pop()
        del self._entries[: -self._most_entries]
        while self.nbytes > self._max_bytes + own * self._is_one_conversation:
            if (oldest := self._entries[0]) is entry:
                entry.drop_checkpoint()
            else:
                self._entries.remove(oldest)

    def _stops(self, entry: _Entry, length: int, shared: int) -> list[int]:
        """Where checkpoints should be: near the end, and where it leaves an earlier prompt."""
        cache, start = entry.cache, len(entry.ids)
        cache = DynamicCache(config=self._model.config) if cache is None else cache
        if not (checkpoints.is_known(cache) and checkpoints.needs_checkpoints(cache)):
            return []
        last, switch = length - _MARGIN, rotary_switch(self._model) or 0
        stops = [shared] * (start + _MARGIN <= shared <= last - _MARGIN) + [max(start, last)]
        # A QuantKVCache takes its statistics from the first piece, so that must not be tiny.
        return [stop for stop in stops if stop >= _MARGIN and not stop <= switch < length]

    def _run(self, entry: _Entry, ids: Tensor, settings: Mapping[str, Any]) -> Any:
        given = {"attention_mask": torch.ones_like(ids), **settings, **self._with(entry.cache)}
        output = self._model.generate(input_ids=ids, **given | {"return_dict_in_generate": True})
        entry.cache = output.get(cache_argument())
        return output

    def _run_to_checkpoints(
        self, entry: _Entry, ids: Tensor, shared: int, settings: Mapping[str, Any]
    ) -> int:
        """Gives how many tokens were replayed."""
        # An MTP head learns of a prompt as the model takes it.
        names = ("custom_generate", "pad_token_id", "use_mtp")
        needed = {k: v for k, v in settings.items() if k in names}
        replayed = 0
        for stop in self._stops(entry, ids.shape[1], shared):
            if stop > len(entry.ids):
                self._run(entry, ids[:, :stop], PLAINLY | needed | {"max_new_tokens": 1})
                entry.ids = ids[0, :stop].tolist()
                replayed += explain(self._model).replayed_tokens
            if not checkpoints.is_known(entry.cache):
                break
            entry.add_checkpoint()
        return replayed

    def _generate(
        self,
        input_ids: Tensor,
        settings: Mapping[str, Any],
        pictures: Mapping[str, Any] | None = None,
        pictures_end: int = 0,
    ) -> tuple[Any, int]:
        """Gives the output, and how many tokens were reused.

        The caller vouches that `pictures` are those of earlier calls, all before `pictures_end`.
        """
        model, ids = self._model, input_ids[0].tolist()
        takes_pieces = self._takes_pieces and not self._must_start_afresh(len(ids), settings)
        # Tensors made in inference mode could not be written in a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            with self._lock:
                self._forget_if_changed()
                least = max(self._least_reused, pictures_end)
                entry, shared = self._take(ids, least) if takes_pieces else (None, 0)
            entry = entry or _Entry([], self._new_cache())
            reused, replayed = len(entry.ids), 0
            if pictures and not reused:
                settings = {**settings, **pictures}
            elif takes_pieces:
                replayed = self._run_to_checkpoints(entry, input_ids, shared, settings)
            output = self._run(entry, input_ids, settings)
        note_reuse(model, reused, replayed)

        entry.ids, entry.prompt_length = output.sequences[0, :-1].tolist(), len(ids)
        is_whole = hasattr(entry.cache, "layers") and entry.ids[: len(ids)] == ids
        is_whole = is_whole and held_tokens(entry.cache, len(entry.ids)) == len(entry.ids)
        # A reply that crosses the switch leaves keys from both sides of it.
        is_whole = is_whole and not len(ids) <= (rotary_switch(model) or 0) < len(entry.ids)
        with self._lock:
            if any(map(may_change_the_model, _callbacks(settings))):
                is_whole = not self._forget_if_changed() and is_whole
            elif self._watch and not self._watch.is_unchanged(model):
                # A model may note something of each prompt, as Qwen's that see pictures do.
                self._watch = Watch(model, config_of)
            if is_whole and takes_pieces:
                self._keep(entry)
        return output, reused


class SoleUsersPrefixCache(PrefixCache):
    def _present_facts(self) -> None:
        """Nothing else has the model, so its weights need no checksum."""
