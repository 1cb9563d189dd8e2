"""Streams a model's replies, and times them."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from inspect import signature
from typing import Any

import torch
from transformers import BatchFeature, LogitsProcessor, LogitsProcessorList, TextStreamer

from .._device import device_for
from .cache import QuantKVCache
from .generation import cache_argument, explain
from .generation.finite import require_finite, total_probability
from .prompting import Message, Prompt, Prompter


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting as the model's generation config has it."""

    max_new_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def generate_arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        random = given.keys() & {"temperature", "top_k", "top_p", "min_p"}
        if self.temperature == 0:
            return {name: given[name] for name in given.keys() - random} | {"do_sample": False}
        return given | {"do_sample": True} if random else given


@dataclass(frozen=True)
class Reply:
    text: str
    # Those that were computed: a chat's earlier turns are already in the cache.
    prompt_tokens: int
    prefill_seconds: float
    new_tokens: int
    # Those that the decode time covers. The first new token comes with the prefill.
    timed_tokens: int
    decode_seconds: float
    was_cut: bool


class _TimingStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        self._write = write
        # When the prompt, and then each new token, reached the host.
        self.arrivals: list[float] = []
        # Not every model that sees pictures gives its prompt back before these.
        self.new_ids: list[int] = []

    def put(self, value: Any) -> None:
        if self.arrivals:
            self.new_ids += value.flatten().tolist()
        self.arrivals.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


class _FiniteLogits(LogitsProcessor):
    """For transformers' own loop, which checks nothing, and waits for each token in any case."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        require_finite(total_probability(scores), self._dtype)
        return scores


class Conversation:
    """Without a chat template, each prompt is plain text that the model continues."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sampling: Sampling,
        system: str | None,
        kv_bits: tuple[int, int] | None = None,
        processor: Any = None,
    ) -> None:
        """Pictures need the model's `processor`."""
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        self._kv_bits = kv_bits
        self._prompter = Prompter(tokenizer, processor)
        self.has_template, self.takes_images = self._prompter.has_template, processor is not None
        if system is not None and not self.has_template:
            raise ValueError("this model has no chat template, so it cannot take a system prompt")
        self._opening = [] if system is None else [Message("system", system)]
        encode, greeting = self._prompter.encode, Message("user", "Hi")
        if system and encode([*self._opening, greeting]) == encode([greeting]):
            warnings.warn("this model's chat template ignores the system prompt", stacklevel=2)
        # Our own loop does that itself, and the warm-up shows whether it runs.
        self._checks_logits = False
        self.clear()

    def clear(self) -> None:
        self._messages = list(self._opening)
        # As an argument of `generate`, under the name that this transformers release gave it.
        self._cache: dict[str, Any] = {}
        self._cached_ids: list[int] = []

    def warm_up(self, prompt: str | None, images: Sequence[Any] = ()) -> None:
        """Compile kernels and record the step now, so that a reply's times do not include that."""
        self.clear()
        encoded = self._encode(Message("user", prompt or "Hello", images))
        # The CPU's kernels do not depend on the token count, and its prefill is slow.
        is_gpu = device_for(self._model.device).is_gpu
        # A model with no chat template may not run without a picture.
        if images and (is_gpu or not self.has_template):
            prompts = [encoded]
        else:
            prompts = [Prompt([1] * count) for count in {1, len(encoded.ids) if is_gpu else 1}]
        for each in prompts:
            self._generate(each, 2, min_new_tokens=2, **self._empty_cache())
        self._checks_logits = not explain(self._model).recorded

    def _empty_cache(self) -> dict[str, Any]:
        bits = self._kv_bits
        return {cache_argument(): QuantKVCache(self._model, *bits)} if bits else {}

    def _encode(self, message: Message) -> Prompt:
        pixels = signature(self._model.generate).parameters.get("pixel_values")
        if pixels and pixels.default is pixels.empty and not message.images:
            raise ValueError("this model answers only with a picture; give it one with --image")
        prompt = self._prompter.encode([*self._messages, message])
        ids = prompt.ids
        if not ids:
            raise ValueError("the prompt has no tokens")
        if self._room(len(ids)) < 1:
            raise ValueError(
                f"the conversation is {len(ids)} tokens long, which leaves no room for a reply "
                f"in this model's context of {self._context()}"
            )
        return prompt

    def _context(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "max_position_embeddings", None)

    def _room(self, used: int) -> int:
        most, context = self._sampling.max_new_tokens, self._context()
        return most if context is None else min(most, context - used)

    def _generate(self, prompt: Prompt, max_new_tokens: int, **others: Any) -> Any:
        arguments = self._sampling.generate_arguments() | others
        config = self._model.generation_config
        if config.pad_token_id is None:
            arguments["pad_token_id"] = self._tokenizer.eos_token_id
        if self._kv_bits and config.cache_implementation is not None:
            arguments["cache_implementation"] = None
        if self._checks_logits:
            arguments["logits_processor"] = LogitsProcessorList([_FiniteLogits(self._model.dtype)])
        with torch.inference_mode():
            device = self._model.device
            batch = torch.tensor([prompt.ids], device=device)
            return self._model.generate(
                input_ids=batch,
                **BatchFeature(prompt.for_images).to(device, dtype=self._model.dtype),
                **arguments | {"max_new_tokens": max_new_tokens},
                attention_mask=torch.ones_like(batch),
                return_dict_in_generate=True,
            )

    def reply(self, prompt: str, write: Callable[[str], None], images: Sequence[Any] = ()) -> Reply:
        """Pass the reply to `write` piece by piece. If interrupted, the turn is forgotten."""
        message = Message("user", prompt, tuple(images))
        encoded = self._encode(message)
        ids = encoded.ids
        # A template may rewrite earlier turns, and then the cache no longer matches.
        known = len(self._cached_ids)
        room = self._room(len(ids))
        reuse = 0 < known < len(ids) and ids[:known] == self._cached_ids
        # Models differ in how they take a new picture beside a filled cache.
        reuse = reuse and not images and encoded.is_plain_from(known)
        cache = self._cache if reuse else self._empty_cache()
        self._cache, self._cached_ids = {}, []

        streamer = _TimingStreamer(self._tokenizer, write)
        given = Prompt(ids) if reuse else encoded
        output = self._generate(given, room, streamer=streamer, **cache)
        new_ids = streamer.new_ids
        text = self._tokenizer.decode(
            new_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

        if self.has_template:
            self._messages += [message, Message("assistant", text)]
            # A cache that the generation config names is sized for one call.
            if self._kv_bits or self._model.generation_config.cache_implementation is None:
                self._cache = {k: v for k, v in output.items() if k in ("cache", "past_key_values")}
                self._cached_ids = (ids + new_ids)[:-1] if self._cache else []
        start, first, *later = streamer.arrivals
        # The step after a picture has other inputs than the warm-up's, and is recorded anew.
        timed = later if given.for_images and later else [first, *later]
        return Reply(
            text=text,
            prompt_tokens=len(ids) - (known if reuse else 0),
            prefill_seconds=first - start,
            new_tokens=len(new_ids),
            timed_tokens=len(timed) - 1,
            decode_seconds=timed[-1] - timed[0],
            was_cut=len(new_ids) == room and new_ids[-1] not in self._tokenizer.all_special_ids,
        )
