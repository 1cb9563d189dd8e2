"""Cuts the start of a text into windows of tokens, each of which a model reads afresh."""

from typing import Any

import torch
from torch import nn

DEFAULT_WINDOW_TOKENS = 512


class ShortTextError(ValueError):
    """So that a caller who knows the text's file can name it."""


def _window_size(model: nn.Module, size: int | None) -> int:
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    context = getattr(config, "max_position_embeddings", None) or 0
    if size is None:
        return min(DEFAULT_WINDOW_TOKENS, context) if context > 0 else DEFAULT_WINDOW_TOKENS
    if size < 2:
        raise ValueError(f"a window needs at least 2 tokens, got {size}")
    if 0 < context < size:
        raise ValueError(f"a window of {size} tokens exceeds this model's context of {context}")
    return size


def _first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """Tokenising takes far more memory than the text, so only as much is done as is needed."""
    characters = 8 * count
    while True:
        ids: list[int] = tokenizer.encode(
            text[:characters], add_special_tokens=False, verbose=False
        )
        # The last tokens may differ from the whole text's, where the cut splits a word.
        if characters >= len(text) or len(ids) >= count + 32:
            return ids[:count]
        characters *= 2


def token_windows(
    model: nn.Module, tokenizer: Any, text: str, most: int, size: int | None
) -> torch.Tensor:
    """`[windows, size]`, on the CPU. Fewer than `most` if the text runs out."""
    if not isinstance(text, str):
        raise TypeError(f"the text must be one str, got {type(text).__name__}")
    if most < 1:
        raise ValueError(f"at least one window is needed, got {most}")
    size = _window_size(model, size)
    # A model that was trained with a first token goes astray in a window without it.
    opening = [id for id in tokenizer.encode("a")[:1] if id == tokenizer.bos_token_id]
    step = size - len(opening)
    ids = _first_tokens(tokenizer, text, most * step)
    if len(ids) < step:
        raise ShortTextError(
            f"the text is too short: it has {len(ids)} tokens, and one window takes {step}"
        )
    return torch.tensor([opening + ids[i : i + step] for i in range(0, len(ids) - step + 1, step)])
