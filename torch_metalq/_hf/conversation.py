"""Streams a model's replies, and times them."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from tqdm import tqdm
from transformers import BatchFeature, LogitsProcessor, LogitsProcessorList

from .._device import device_for
from .cache import QuantKVCache
from .generation import cache_argument, explain
from .generation.finite import require_finite, total_probability
from .generation.model import takes_own_loop
from .generation.prompt import showing_progress
from .generation.state import MOST_TOKENS
from .prefixes.cache import SoleUsersPrefixCache
from .prompting import Message, Prompt, Prompter

# What a character decodes to until its last byte has come.
_BROKEN = "\ufffd"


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
    # What became of the drafts, in words, if any were asked for.
    drafts: str | None = None


class _TimingStreamer:
    """Writes each token's text at once, where transformers' streamer waits for a word to end."""

    def __init__(self, decode: Callable[[list[int]], str], write: Callable[[str], None]) -> None:
        self._decode, self._write = decode, write
        # When the prompt, and then each new token, reached the host.
        self.arrivals: list[float] = []
        # Not every model that sees pictures gives its prompt back before these.
        self.new_ids: list[int] = []
        # A token's text depends on the one before it, so decoding starts at an earlier one.
        self._first = self._written = 0

    def put(self, value: Any) -> None:
        self.arrivals.append(time.perf_counter())
        if len(self.arrivals) == 1:
            return
        self.new_ids += value.flatten().tolist()
        if (text := self._decode(self.new_ids[self._first :])).endswith(_BROKEN):
            return
        self._write(text[self._written :])
        self._written = len(text)
        if (last := self._decode(self.new_ids[-1:])) and _BROKEN not in last:
            self._first, self._written = len(self.new_ids) - 1, len(last)

    def end(self) -> None:
        self._write(self._decode(self.new_ids[self._first :])[self._written :])


class _FiniteLogits(LogitsProcessor):
    """For transformers' own loop, which checks nothing, and waits for each token in any case."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        require_finite(total_probability(scores), self._dtype)
        return scores


class _EarlierTurns(SoleUsersPrefixCache):
    _is_one_conversation = True


@contextmanager
def _progress_bar() -> Iterator[None]:
    """On standard error, for as long as a prompt of several chunks runs."""
    bars: list[Any] = []

    def show(done: int, total: int) -> None:
        if not bars:
            bar = tqdm(None, "Reading the prompt", total, leave=False, unit=" tokens", initial=done)
            bars.append(stack.enter_context(bar))
        bars[0].update(done - bars[0].n)
        if done == total:
            bars.pop().close()

    with ExitStack() as stack, showing_progress(show):
        yield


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
        drafting: Mapping[str, Any] | None = None,
    ) -> None:
        """Pictures need the model's `processor`. `drafting` holds arguments of `generate`."""
        self._drafting = dict(drafting or {})
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        self._prompter = Prompter(tokenizer, processor)
        self.has_template, self.takes_images = self._prompter.has_template, processor is not None
        if system is not None and not self.has_template:
            raise ValueError("this model has no chat template, so it cannot take a system prompt")
        self._opening = [] if system is None else [Message("system", system)]
        encode, greeting = self._prompter.encode, Message("user", "Hi")
        if system and encode([*self._opening, greeting]) == encode([greeting]):
            warnings.warn("this model's chat template ignores the system prompt", stacklevel=2)
        # Our own loop checks the logits itself.
        self._checks_logits = not takes_own_loop(model)
        self._has_decoded = False
        self._make_cache = partial(QuantKVCache, model, *kv_bits) if kv_bits else None
        self._earlier = _EarlierTurns(model, make_cache=self._make_cache)
        self.clear()

    def clear(self) -> None:
        self._messages = list(self._opening)
        self._earlier.clear()
        # The length of the latest prompt that brought a picture.
        self._pictures_end = 0

    def warm_up(self, prompt: str | None, images: Sequence[Any] = ()) -> None:
        """Compile kernels and record the step now, so that a reply's times do not include that."""
        self.clear()
        encoded = self._encode(Message("user", prompt or "Hello", images))
        device, length = device_for(self._model.device), len(encoded.ids)
        is_gpu, replayed = device.is_gpu, device.most_eager_tokens + 1
        # A model with no chat template may not run without a picture.
        if images and (is_gpu or not self.has_template):
            prompts = [encoded]
        else:
            # A GPU's kernels depend on the sizes of the chunks. The CPU's do not, and it is slow.
            like = min(length, MOST_TOKENS + length % MOST_TOKENS if is_gpu else replayed)
            # A chat's prompts will grow long enough to be replayed.
            fits = replayed + 2 <= (self._context() or sys.maxsize)
            grown = replayed if fits and not prompt else like
            prompts = [Prompt([1] * each) for each in sorted({1, like, max(like, grown)})]
        # Drafts begin once a few plain steps have been timed.
        count = 12 if self._drafting else 2
        for each in prompts:
            count = min(count, max(2, (self._context() or sys.maxsize) - len(each.ids)))
            self._generate(each, self._settings(count, min_new_tokens=count))
        self._checks_logits, self._has_decoded = not explain(self._model).recorded, True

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

    def _settings(self, max_new_tokens: int, **others: Any) -> dict[str, Any]:
        settings = self._sampling.generate_arguments() | self._drafting | others
        if self._model.generation_config.pad_token_id is None:
            settings["pad_token_id"] = self._tokenizer.eos_token_id
        if self._checks_logits:
            settings["logits_processor"] = LogitsProcessorList([_FiniteLogits(self._model.dtype)])
        return settings | {"max_new_tokens": max_new_tokens}

    def _generate(self, prompt: Prompt, settings: dict[str, Any], is_turn: bool = False) -> int:
        """A turn starts from the cache of the one before it. Gives how many tokens that saved."""
        model = self._model
        ids = torch.tensor([prompt.ids], device=model.device)
        pictures = BatchFeature(prompt.for_images).to(model.device, dtype=model.dtype)
        if is_turn:
            # Models differ in how they take a picture beside a filled cache.
            end = (
                self._pictures_end if prompt.is_plain_from(self._pictures_end) else len(prompt.ids)
            )
            return self._earlier._generate(ids, settings, pictures, end)[1]
        if self._make_cache:
            settings = settings | {
                cache_argument(): self._make_cache(),
                "cache_implementation": None,
            }
        with torch.inference_mode():
            model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), **pictures, **settings
            )
        return 0

    def _describe_drafts(self) -> str | None:
        if not self._drafting:
            return None
        report = explain(self._model)
        return report._drafts() or report.reason or "none promised a gain"

    def reply(
        self,
        prompt: str,
        write: Callable[[str], None],
        images: Sequence[Any] = (),
        is_alone: bool = False,
    ) -> Reply:
        """Pass the reply to `write` piece by piece. If interrupted, the turn is forgotten.

        With `is_alone`, no cache is kept for a next turn.
        """
        message = Message("user", prompt, tuple(images))
        encoded = self._encode(message)
        ids, room = encoded.ids, self._room(len(encoded.ids))
        if images:
            self._pictures_end = len(ids)
        decode = partial(
            self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        streamer, start = _TimingStreamer(decode, write), time.perf_counter()
        with _progress_bar():
            settings = self._settings(room, streamer=streamer)
            reused = self._generate(encoded, settings, self.has_template and not is_alone)
        new_ids = streamer.new_ids
        text = decode(new_ids)

        if self.has_template:
            self._messages += [message, Message("assistant", text)]
        _, first, *later = streamer.arrivals
        # The first step is recorded, and so is the one after a picture, whose inputs differ.
        was_recorded = not self._has_decoded or (encoded.for_images and not reused)
        timed = later if was_recorded and later else [first, *later]
        self._has_decoded |= bool(later)
        return Reply(
            text=text,
            prompt_tokens=len(ids) - reused,
            prefill_seconds=first - start,
            new_tokens=len(new_ids),
            timed_tokens=len(timed) - 1,
            decode_seconds=timed[-1] - timed[0],
            was_cut=len(new_ids) == room and new_ids[-1] not in self._tokenizer.all_special_ids,
            drafts=self._describe_drafts(),
        )
