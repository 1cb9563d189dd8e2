"""What the loop needs to know about a cache before it starts."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from transformers import (
    Cache,
    CompileConfig,
    DynamicCache,
    GenerationMixin,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from ..._plan.launch import power_of_two_from
from .. import compat
from ..compat import CacheLayerMixin

_LEAST_COMPILED_CAPACITY = 1024


@cache
def cache_argument() -> str:
    """The name under which this release of transformers passes a cache."""
    known = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return "cache" if "cache" in known else "past_key_values"


def cache_name(arguments: Mapping[str, Any]) -> str:
    """Older releases have another name for that of a model with no attention."""
    return "cache_params" if arguments.get("cache_params") is not None else cache_argument()


def find_cache(arguments: Mapping[str, Any]) -> Any:
    found = arguments.get(cache_name(arguments))
    return found if isinstance(found, Cache) else None


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many first tokens they have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def held_tokens(cache: Any, default: int) -> int:
    """A recurrent layer may not count, so `default` serves a cache that has no other kind."""
    # An EncoderDecoderCache has none of its own.
    layers = getattr(cache, "layers", ())
    lengths = (int(x.get_seq_length()) for x in layers if isinstance(x, CacheLayerMixin))
    return next(filter(None, lengths), default)


def has_recurrent_layers(cache: Any) -> bool:
    return any(isinstance(layer, compat.LinearAttentionLayer) for layer in cache.layers)


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)


def _rotary_settings(model: Any, kind: str) -> list[dict[str, Any]]:
    settings = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer = (each for each in (settings, *settings.values()) if isinstance(each, dict))
    return [each for each in by_layer if each.get("rope_type") == kind]


def rescales_with_length(model: Any) -> bool:
    """Whether, beyond its `rotary_switch`, each length has a rotary embedding of its own."""
    return bool(_rotary_settings(model, "dynamic"))


def rotary_switch(model: Any) -> int | None:
    """All the keys of a pass are rotated otherwise, once its last position is beyond this."""
    long = _rotary_settings(model, "longrope")
    lengths = [each.get("original_max_position_embeddings") for each in long]
    lengths.append(context_length(model) if rescales_with_length(model) else None)
    return min(filter(None, (*lengths, compat.length_that_drops_the_cache(model))), default=None)


class _NoticingLayers(list[Any]):
    def __init__(self, layers: list[Any], notice: Callable[[], None]) -> None:
        super().__init__(layers)
        self._notice = notice

    def __getitem__(self, index: Any) -> Any:
        self._notice()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self._notice()
        return super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, ([*self],)


@contextmanager
def before_any_use(cache: Any, prepare: Callable[[], None]) -> Iterator[None]:
    """Calls `prepare` once, if this thread reaches for its layers, as all its methods do."""
    layers, thread = cache.layers, threading.get_ident()

    def notice() -> None:
        if threading.get_ident() == thread and isinstance(cache.layers, _NoticingLayers):
            cache.layers = layers
            prepare()

    try:
        cache.layers = _NoticingLayers(layers, notice)
        yield
    finally:
        if isinstance(cache.layers, _NoticingLayers):
            cache.layers = layers


def is_fixed_size(cache: Any) -> bool:
    return cache is not None and cache.is_compileable and type(cache) is not DynamicCache


def check_room(cache: Any, cached_tokens: int, prompt_length: int) -> None:
    # Writing past the end would be a device-side assertion on a GPU, which ends the process.
    for layer in cache.layers:
        capacity = -1 if getattr(layer, "is_sliding", True) else layer.get_max_length()
        if 0 <= capacity < cached_tokens:
            raise ValueError(
                f"the cache holds {capacity} tokens, but this call may need {cached_tokens}; "
                "make a larger one, or lower max_new_tokens"
            )
    is_plain = cache.layers and all(type(layer) is StaticLayer for layer in cache.layers)
    if is_plain and (held := int(cache.get_seq_length())) >= prompt_length:
        raise ValueError(
            f"the cache already holds {held} tokens, and the prompt has only {prompt_length}; "
            "pass the whole conversation, or reset() the cache"
        )


def cache_to_compile_for(config: Any, tokens: int) -> Any:
    """A static one for `tokens` or more. Its sizes are few, because each is compiled for."""
    capacity = max(_LEAST_COMPILED_CAPACITY, power_of_two_from(tokens))
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or capacity
    capacity = max(tokens, min(capacity, context))
    cache = StaticCache(config=config, max_cache_len=capacity)
    # A sliding layer counts in Python, so no two of its steps are alike. The mask slides anyway.
    cache.layers = [
        StaticLayer(capacity) if type(layer) is StaticSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    return cache


def compiling_arguments(model: Any, tokens: int) -> tuple[Any, Any]:
    """The cache and the `compile_config` with which `lean_generate` runs through inductor."""
    return cache_to_compile_for(model.config, tokens), CompileConfig()
