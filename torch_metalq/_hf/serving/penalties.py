"""OpenAI's logit bias, and its frequency and presence penalties, which transformers lacks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor


class Penalties(LogitsProcessor):
    """For one sequence. Only the reply's tokens are counted."""

    def __init__(
        self, prompt_length: int, frequency: float, presence: float, bias: Mapping[int, float]
    ) -> None:
        self._prompt_length, self._frequency, self._presence = prompt_length, frequency, presence
        self._given_bias = bias
        # The bias and the count of each token, for a sequence of `_counted` tokens.
        self._tensors: tuple[Tensor, Tensor] | None = None
        self._counted = prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # transformers' own loop for drafts goes back over rejected tokens.
        if self._tensors is None or input_ids.shape[1] <= self._counted:
            bias = torch.zeros(scores.shape[1], device="cpu")
            bias[list(self._given_bias)] = torch.tensor([*self._given_bias.values()], device="cpu")
            self._tensors = bias.to(scores), torch.zeros_like(scores)
            self._counted = self._prompt_length
        (bias, counts), new = self._tensors, input_ids[:, self._counted :]
        if new.numel():
            counts.scatter_add_(1, new, counts.new_ones(new.shape))
        self._counted = input_ids.shape[1]
        return scores + bias - self._frequency * counts - self._presence * counts.clamp(max=1)
