"""Chooses each next token exactly as transformers' own loop does."""

from typing import Any

import torch
from torch import Tensor

from .. import compat


def _likeliest(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:
        # NumPy's is vectorised, and torch's is not.
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def _sampled(probabilities: Tensor) -> Tensor:
    if probabilities.is_mps:
        # multinomial's own method. Before torch 2.13, its checks wait for the GPU.
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1)
    return torch.multinomial(probabilities, 1).squeeze(1)


class Chooser:
    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self._processors, self._criteria, self._config = processors, criteria, config
        batch, self._length = prompt.shape
        # Both a length in the config and one among the criteria end up here.
        self._most = max(criteria.max_length or config.max_length, self._length + 1)
        self._buffer = prompt.new_empty(batch, self._most, dtype=torch.long)
        self._buffer[:, : self._length] = prompt
        self.sequences = self._buffer[:, : self._length]
        self.finished = torch.zeros(batch, dtype=torch.bool, device=prompt.device)
        # A lone sequence is never continued past its end.
        pads = batch > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._padding = compat.padding_token(config).to(prompt.device) if pads else None
        records = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if records and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if records and config.output_logits else None

    @property
    def room(self) -> int:
        return self._most - self._length

    def choose(self, logits: Tensor) -> Tensor:
        """Extends the sequences, and gives their new tokens. Nothing here waits for the GPU."""
        # A copy, because the next replay of a CUDA graph overwrites its results.
        logits = logits[:, -1].to(self._buffer.device, torch.float32, copy=True)
        scores = self._processors(self.sequences, logits) if self._processors else logits
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        tokens = _sampled(scores.softmax(-1)) if self._config.do_sample else _likeliest(scores)
        if self._padding is not None:
            tokens = torch.where(self.finished, self._padding, tokens)

        self._buffer[:, self._length] = tokens
        self._length += 1
        self.sequences = self._buffer[:, : self._length]
        for criterion in self._criteria:
            self.finished |= criterion(self.sequences, self.scores)
        return tokens
