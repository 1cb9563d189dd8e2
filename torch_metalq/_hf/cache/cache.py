"""The cache that a user passes to a model."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..compat import CacheLayerMixin, LinearAttentionLayer
from ..recurrent_state import recurrent_tensors, set_counts
from .calls import Calls
from .coding import Tables
from .hybrid import HybridLayer, MixedCache, attention_layers, with_attention
from .layer import CacheSettings, PackedLayer, cropped_length
from .models import head_sizes, served_config
from .stepping import Stepping, check_filled


def _layer_like(usual: Any, settings: CacheSettings, tables: Tables) -> Any:
    """What takes the place of a layer of transformers' own cache."""
    if not isinstance(usual, CacheLayerMixin):
        return usual
    packed = PackedLayer(settings, tables, getattr(usual, "sliding_window", 0))
    if isinstance(usual, LinearAttentionLayer):
        return HybridLayer(packed, usual.number_of_states)
    return packed


class QuantKVCache(MixedCache):
    """Holds a model's keys and values in 4 or 8 bits. Attention reads the codes directly.

    Pass it to `model.generate` or to the model, as you would any cache. It grows as needed, unless
    `max_cache_len` fixes its size, and then it can be compiled. `centroids`, of shape `[16]` or
    `[16, head_dim]`, replace the levels of a 4-bit code, and `seed` chooses the rotation. The first
    prompt attends to itself in float, unless `exact_prompt` is false; where `generate` replays a
    long one on 8-bit keys, its first 512 tokens do. Recurrent state stays in float.

    The model's attention implementation is renamed, as from "sdpa" to "metalq:sdpa". With any other
    cache it computes as before.
    """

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
        config = served_config(model)
        self._settings = CacheSettings(key_bits, value_bits, max_cache_len, exact_prompt)
        tables = Tables(head_sizes(model, config), centroids, seed)
        usual = DynamicCache(config=config).layers
        super().__init__(layers=[_layer_like(layer, self._settings, tables) for layer in usual])
        self._calls = Calls(config, self._packed)

    @property
    def _packed(self) -> dict[int, PackedLayer]:
        return attention_layers(self.layers)

    @property
    def _recurrent(self) -> list[Any]:
        """The layers that hold such state by now."""
        return [
            layer
            for layer in self.layers
            if isinstance(layer, LinearAttentionLayer) and any(layer.has_previous_state.values())
        ]

    def __repr__(self) -> str:
        return (
            f"QuantKVCache(key_bits={self._settings.key_bits}, "
            f"value_bits={self._settings.value_bits}, max_cache_len={self._settings.most_tokens})"
        )

    @property
    def nbytes(self) -> int:
        """The memory that the layers hold, spare slots included."""
        states = recurrent_tensors(self._recurrent)
        return sum(layer.nbytes for layer in self._packed.values()) + sum(t.nbytes for t in states)

    @property
    def _lacks_statistics(self) -> bool:
        """Whether some row's keys may yet need centring, which takes their queries."""
        return any(not layer.has_statistics for layer in self._packed.values())

    def _expect(self, length: int) -> None:
        """Refuses a `generate` that would not fit, before any work, and grows no further."""
        for layer in self._packed.values():
            layer.check_room(length)
            layer.final_length = length

    def _stepping(
        self, length: Tensor, capacity_for: Callable[[int], int] | None = None
    ) -> Stepping:
        """For steps that are recorded. `length` is int64 `[1]`, and the caller's to advance."""
        self._check_whole()
        return Stepping(self.layers, self._calls.config, length, capacity_for)

    def _miniature(self, positions: int) -> "QuantKVCache":
        """A cache of the same kind that holds so many made-up positions, to record a step on."""
        packed = self._packed
        check_filled(packed.values())
        twin, generator = copy.copy(self), torch.Generator().manual_seed(0)
        twin._settings = replace(self._settings, most_tokens=None)
        small = {index: layer.miniature(positions, generator) for index, layer in packed.items()}
        # This copies the recurrent states alone.
        spared = {id(layer): layer for layer in small.values()}
        twin.layers = copy.deepcopy(with_attention(self.layers, small), spared)
        set_counts(twin.layers, positions)
        twin._calls = Calls(self._calls.config, small)
        return twin

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self._attention_at(layer_idx).offset()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        layer = self._attention_at(layer_idx)
        if not torch.compiler.is_compiling():
            self._check_whole()
            # Now, because a recurrent layer could not go back.
            if layer.count is not None:
                layer.check_room(layer.count + query_length)
        sizes: tuple[int, int] = layer.get_mask_sizes(query_length)
        self._calls.expect_mask()
        return sizes

    def _check_whole(self) -> None:
        if self._calls.is_midway and self._recurrent:
            raise ValueError(
                "a call was refused or interrupted after the cache's recurrent layers had taken "
                "its tokens, and they cannot go back; reset() it"
            )
        ends = self._attention_at(self._calls.first), self._attention_at(self._calls.last)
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
        packed, recurrent, removed = self._packed.values(), self._recurrent, 0
        if tokens_to_remove != 0:
            length = min(cropped_length(x.get_seq_length(), tokens_to_remove) for x in packed)
            removed = self.get_seq_length() - length
            if removed and not all(layer.record_past and layer.is_croppable for layer in recurrent):
                raise ValueError(
                    f"cannot crop to {length} tokens: the cache's recurrent layers have not kept "
                    "their earlier states"
                )
            for layer in packed:
                layer.check_rewind(length)
        # Even with nothing to remove, these drop the past that they have recorded.
        for layer in recurrent:
            if layer.record_past:
                layer.crop(-removed)
        if tokens_to_remove != 0:
            for layer in packed:
                layer.rewind(length)

    def reset(self) -> None:
        for layer in self._packed.values():
            layer.reset()
        for index, layer in enumerate(self.layers):
            if not isinstance(layer, LinearAttentionLayer):
                continue
            if self._settings.most_tokens is not None:
                # A compiled step has recorded the addresses.
                layer.reset()
            elif isinstance(layer, HybridLayer):
                self.layers[index] = HybridLayer(layer.attention, layer.number_of_states)
            else:
                self.layers[index] = LinearAttentionLayer(number_of_states=layer.number_of_states)
        self._calls.is_midway = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for layer in (*self._packed.values(), *self._recurrent):
            layer.reorder_cache(beam_idx)

    def _take_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        if not (layer := self._attention_at(0)).is_empty:
            self.reorder_cache(change(torch.arange(layer.batch_size, device=layer.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._take_rows(lambda rows: rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._take_rows(lambda rows: rows.repeat_interleave(repeats))
