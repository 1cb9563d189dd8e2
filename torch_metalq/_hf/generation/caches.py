"""What the loop needs to know about a cache, and the static one that it keeps for a model."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import (
    Cache,
    DynamicCache,
    GenerationMixin,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

_LEAST_CAPACITY = 1024

# By model: what the cache was made for, and the cache.
_kept: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()


@cache
def cache_argument() -> str:
    """The name under which this release of transformers passes a cache."""
    known = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return "cache" if "cache" in known else "past_key_values"


def find_cache(arguments: Mapping[str, Any]) -> Any:
    found = arguments.get(cache_argument())
    return found if isinstance(found, Cache) else None


def is_fixed_size(cache: Any) -> bool:
    return cache is not None and cache.is_compileable and type(cache) is not DynamicCache


def is_plain_static(cache: Any) -> bool:
    """Whether every layer holds position `i` at index `i` of a float tensor."""
    return is_fixed_size(cache) and all(type(layer) is StaticLayer for layer in cache.layers)


def replayable_capacity(config: Any, tokens: int) -> int:
    """`tokens` or more. Sizes are few, because each one is compiled for."""
    capacity = max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or capacity
    return max(tokens, min(capacity, context))


def replayable_cache(config: Any, tokens: int) -> Any:
    capacity = replayable_capacity(config, tokens)
    cache = StaticCache(config=config, max_cache_len=capacity)
    # A sliding layer counts in Python, so no two of its steps are alike. The mask slides anyway.
    cache.layers = [
        StaticLayer(capacity) if type(layer) is StaticSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    return cache


def take_kept_cache(model: Any, batch: int, tokens: int) -> tuple[object, Any]:
    """An empty cache, if possible at the addresses that the model's CUDA graph recorded."""
    purpose = (batch, model.device, model.dtype, torch.is_inference_mode_enabled())
    kept_for, cache = _kept.pop(model, (None, None))
    if kept_for != purpose or cache.get_max_length() < tokens:
        return purpose, replayable_cache(model.config, tokens)
    cache.reset()
    return purpose, cache


def keep_cache(model: Any, taken: tuple[object, Any]) -> None:
    _kept[model] = taken


def can_forget_a_token(cache: Any) -> bool:
    return cache is not None and all(
        type(layer) is StaticLayer
        # Layers that drop or merge old states cannot go back unless they were told to record.
        or (
            getattr(layer, "is_croppable", False)
            and not getattr(layer, "is_sliding", False)
            and not hasattr(layer, "record_past")
        )
        for layer in cache.layers
    )


def forget_a_token(cache: Any) -> None:
    for layer in cache.layers:
        if type(layer) is StaticLayer:
            # Older releases cannot crop this.
            layer.cumulative_length.sub_(1)
        else:
            layer.crop(-1)
