"""Chooses each next token as transformers' own loop does, with no wait for the GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.choosing import choose
from .. import compat

# In the order in which the kernel applies them, with the attribute that it takes from each.
_WARPERS = {
    TemperatureLogitsWarper: ("temperature", 1.0),
    TopKLogitsWarper: ("top_k", 0),
    TopPLogitsWarper: ("top_p", 1.0),
    MinPLogitsWarper: ("min_p", 0.0),
}
_LEAST_ROOM = 1024
# The largest draw that MPS rounds to zero.
_LEAST_MPS_DRAW = 2.0**-25


def _split_warpers(processors: list[Any]) -> tuple[list[Any], list[float]]:
    """The processors that have to be called, and the kernel's settings for those after them."""
    called, settings = list(processors), []
    for kind, (name, neutral) in reversed(_WARPERS.items()):
        last = called[-1] if called else None
        is_usual = (
            type(last) is kind
            and getattr(last, "min_tokens_to_keep", 1) == 1
            and getattr(last, "filter_value", -torch.inf) == -torch.inf
        )
        settings.append(getattr(called.pop(), name) if is_usual else neutral)
    return called, settings[::-1]


def _ignores_repeats(processor: Any) -> bool:
    """Whether it gives the same scores if a sequence's tokens are said again."""
    if type(processor) is RepetitionPenaltyLogitsProcessor:
        return processor.prompt_ignore_length is None
    return type(processor) in _WARPERS


def _draw_exponential(noise: Tensor, generator: torch.Generator | None = None) -> None:
    """As torch.multinomial draws, so that a seed gives the same tokens."""
    if noise.is_cpu:
        # The very numbers of `exponential_`, whose own logarithm is not vectorised.
        uniform = torch.rand(
            noise.shape, generator=generator, dtype=torch.float64, device=noise.device
        )
        noise.copy_(uniform.neg_().log1p_()).neg_()
    else:
        noise.exponential_(generator=generator)
    if noise.is_mps:
        # A large vocabulary gets a zero every few hundred steps, on which any token would win.
        noise.clamp_(min=_LEAST_MPS_DRAW)


class Chooser:
    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        (batch, self.length), device = prompt.shape, prompt.device
        # Both a length in the config and one among the criteria end up here.
        self._limits = [c for c in criteria if type(c) is MaxLengthCriteria]
        most = min((limit.max_length for limit in self._limits), default=config.max_length)
        self._most: int = max(most, self.length + 1)
        self._buffer = prompt.long()
        # Each sequence's latest token, and whether it has ended.
        self.chosen = torch.zeros(2, batch, dtype=torch.int64, device=device)
        records = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if records and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if records and config.output_logits else None

        # With None, it draws from the device's own.
        self.generator: torch.Generator | None = None
        # While this is set there is no room, so a loop stops after the present token.
        self.is_paused = False

        self._samples, called = config.do_sample, list(processors)
        self._noise: Tensor | None = None
        self._settings: list[float] = []
        if self._samples and self.scores is None:
            called, self._settings = _split_warpers(called)
        self._processors = type(processors)(called)
        # MPS compiles and keeps graphs for each length, and the buffer's seldom changes.
        self._shows_buffer = all(map(_ignores_repeats, called))

        ends = [c.eos_token_id.flatten() for c in criteria if type(c) is EosTokenCriteria]
        ends = [tokens.to(device, torch.int64) for tokens in ends if tokens.numel()]
        self._ends = torch.cat(ends) if ends else None
        self._criteria = [
            c for c in criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)
        ]
        # A lone sequence is never continued past its end.
        pads = batch > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._padding = int(compat.padding_token(config)) if pads else -1
        self._cannot_pad = pads and self._padding < 0

    @property
    def room(self) -> int:
        return 0 if self.is_paused else self._most - self.length

    @property
    def sequences(self) -> Tensor:
        return self._buffer[:, : self.length].contiguous()

    def _processed(self, logits: Tensor) -> Tensor:
        device = self.chosen.device
        is_seen = self._processors or self.scores is not None or self.logits is not None
        if not is_seen and logits.dtype in FLOAT_DTYPES:
            return logits.to(device)
        # A copy, because the next step overwrites its logits.
        logits = logits.to(device, torch.float32, copy=True)
        scores: Tensor = logits
        if self._processors:
            ids = self._buffer if self._shows_buffer else self.sequences
            scores = self._processors(ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return scores if scores.dtype in FLOAT_DTYPES else scores.float()

    def append(self) -> None:
        """Adds the chosen tokens to the sequences."""
        if self.length == self._buffer.shape[1]:
            # A limit may be far beyond what is ever reached.
            more = min(self.room, max(_LEAST_ROOM, self.length))
            # A token that its sequence holds anyway, since processors may see the spare places.
            spare = self.chosen[0, :, None].expand(-1, more)
            self._buffer = torch.cat([self._buffer, spare], dim=1)
        self._buffer[:, self.length] = self.chosen[0]
        self.length += 1

    def choose(self, logits: Tensor) -> None:
        """From `[batch, vocabulary]` into `chosen`, and on to the sequences."""
        if self._cannot_pad and self.chosen[1].any():
            raise ValueError(
                f"a sequence has ended before the others, and pad_token_id is {self._padding}, "
                "which is not a token; pass one that is"
            )
        scores = self._processed(logits)
        if self._samples:
            if self._noise is None or self._noise.shape != scores.shape:
                self._noise = scores.new_empty(scores.shape, dtype=torch.float32)
            _draw_exponential(self._noise, self.generator)
        choose(scores, self.chosen, self._ends, self._padding, self._noise, *self._settings)
        self.append()
        for criterion in self._criteria:
            self.chosen[1] |= criterion(self.sequences, self.scores)

    def finish(self) -> Tensor:
        sequences = self.sequences.clone()
        for limit in self._limits:
            # It warns of a reply that went past the model's context.
            limit(sequences, self.scores)
        return sequences
