"""The cache that a user passes to a model, and which models it can serve."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..._formats.kv_tables import check_head_size
from .. import compat
from .calls import Calls
from .layer import PackedLayer, Settings, Tables, cropped_length
from .stepping import Stepping, check_filled

_LAYER_TYPES = ("full_attention", "sliding_attention")


def _layer_types(config: Any) -> list[str]:
    if named := getattr(config, "layer_types", None):
        return list(named)
    kind = "full_attention"
    if getattr(config, "sliding_window", None):
        kind = "sliding_attention"
    elif getattr(config, "attention_chunk_size", None):
        kind = "chunked_attention"
    return [kind] * int(config.num_hidden_layers)


def _obstacle(model: Any, config: Any) -> str | None:
    def has(name: str) -> Any:
        return getattr(config, name, None)

    if model.config.is_encoder_decoder or has("add_cross_attention"):
        return "it is an encoder-decoder model"
    if has("kv_lora_rank"):
        return "it uses latent attention, which computes on what it caches"
    if has("num_kv_shared_layers") or "reuse" in (has("kv_sharing_modes") or ()):
        return "its layers share keys and values"
    if compat.is_marked_recurrent(model):
        return "it has recurrent layers"
    if others := sorted(set(_layer_types(config)) - set(_LAYER_TYPES)):
        return f"it has layers of type {', '.join(others)}"
    if not compat.uses_attention_interface(model):
        return "it does not use transformers' attention interface"
    return None


def _served_config(model: Any) -> Any:
    """The config that the decoder's attention reads."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise TypeError(f"QuantKVCache needs a transformers model, got {type(model).__name__}")
    config = model.config
    config = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    if obstacle := _obstacle(model, config):
        raise ValueError(f"QuantKVCache cannot serve {type(model).__name__}: {obstacle}")
    return config


def _windows(config: Any) -> list[int]:
    """How many positions a query sees in each layer; 0 for all."""
    return [config.sliding_window if k == "sliding_attention" else 0 for k in _layer_types(config)]


def _head_sizes(model: Any, config: Any) -> set[int]:
    sizes = {
        module.head_dim
        for module in model.modules()
        if getattr(module, "config", None) is config and "head_dim" in vars(module)
    } or {getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads}
    for size in sizes:
        check_head_size(size)
    return sizes


class QuantKVCache(Cache):
    """Holds a model's keys and values in 4 or 8 bits. Attention reads the codes directly.

    Pass it to `model.generate` or to the model, as you would any cache. It grows as needed, unless
    `max_cache_len` fixes its size, and then it can be compiled. `centroids`, of shape `[16]` or
    `[16, head_dim]`, replace the levels of a 4-bit code, and `seed` chooses the rotation. The first
    prompt attends to itself in float, unless `exact_prompt` is false.

    The model's attention implementation is renamed, as from "sdpa" to "metalq:sdpa". With any other
    cache it computes as before.
    """

    layers: list[Any]

    def __init__(
        self,
        model: Any,
        key_bits: int = 8,
        value_bits: int = 4,
        *,
        max_cache_len: int | None = None,
        centroids: Tensor | None = None,
        seed: int = 0,
        exact_prompt: bool = True,
    ) -> None:
        for name, bits in (("key_bits", key_bits), ("value_bits", value_bits)):
            if not isinstance(bits, int) or bits not in (4, 8):
                raise ValueError(f"{name} must be 4 or 8, got {bits!r}")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len must be a whole number above 0, got {max_cache_len!r}")
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an int, got {seed!r}")
        config = _served_config(model)
        self._settings = Settings(key_bits, value_bits, max_cache_len, exact_prompt)
        tables = Tables(_head_sizes(model, config), centroids, seed)
        layers = [PackedLayer(self._settings, tables, w) for w in _windows(config)]
        super().__init__(layers=[*layers])
        self._calls = Calls(config, self.layers)

    def __repr__(self) -> str:
        return (
            f"QuantKVCache(key_bits={self._settings.key_bits}, "
            f"value_bits={self._settings.value_bits}, max_cache_len={self._settings.most_tokens})"
        )

    @property
    def nbytes(self) -> int:
        """The memory that the layers hold, spare slots included."""
        return sum(layer.nbytes for layer in self.layers)

    def _expect(self, length: int) -> None:
        """Refuses a `generate` that would not fit, before any work, and grows no further."""
        for layer in self.layers:
            layer.check_room(length)
            layer.final_length = length

    def _stepping(self, length: Tensor) -> Stepping:
        """For steps that are recorded. `length` is int64 `[1]`, and the caller's to advance."""
        self._check_whole()
        return Stepping(self.layers, self._calls.config, length)

    def _miniature(self, positions: int) -> "QuantKVCache":
        """A cache of the same kind that holds so many made-up positions, to record a step on."""
        check_filled(self.layers)
        twin, generator = copy.copy(self), torch.Generator().manual_seed(0)
        twin._settings = replace(self._settings, most_tokens=None)
        twin.layers = [layer.miniature(positions, generator) for layer in self.layers]
        twin._calls = Calls(self._calls.config, twin.layers)
        return twin

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Gives NaN, in the shape of the new keys. Only the attention function reads the codes."""
        given = self._calls.receive(layer_idx, key_states, value_states)
        return given, given

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.layers[layer_idx or 0].offset()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if not torch.compiler.is_compiling():
            self._check_whole()
        sizes: tuple[int, int] = self.layers[layer_idx or 0].get_mask_sizes(query_length)
        self._calls.expect_mask()
        return sizes

    def _check_whole(self) -> None:
        ends = self.layers[0], self.layers[-1]
        # After a compiled step, which is never left half done, this would wait for the device.
        if all(layer.count is None for layer in ends):
            return
        first, last = (layer.get_seq_length() for layer in ends)
        if first != last:
            raise ValueError(
                f"an interrupted call left {first} tokens in the cache's first layer and {last} "
                "in its last; crop() it to the smaller number, or reset() it"
            )

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` removes the last n tokens, and `crop(n)` keeps the first n."""
        if tokens_to_remove == 0:
            return
        length = min(cropped_length(x.get_seq_length(), tokens_to_remove) for x in self.layers)
        for layer in self.layers:
            layer.check_rewind(length)
        for layer in self.layers:
            layer.rewind(length)
