"""A cache in which only some layers attend. Recurrent ones are transformers' own, in float."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache

from ..compat import CacheLayerMixin, LinearAttentionLayer
from .calls import Calls


class HybridLayer(LinearAttentionLayer, CacheLayerMixin):
    """Has recurrent state of its own, and beside it a layer of packed keys and values."""

    def __init__(self, attention: Any, number_of_states: int) -> None:
        CacheLayerMixin.__init__(self)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        self.attention, self.is_sliding = attention, attention.is_sliding

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return bool(self.attention.is_compileable and not self.record_past)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.attention.update(key_states, value_states)

    def get_seq_length(self) -> Any:
        return self.attention.get_seq_length()

    def get_mask_sizes(self, query_length: int) -> Any:
        return self.attention.get_mask_sizes(query_length)

    def get_max_length(self) -> Any:
        return self.attention.get_max_length()


def attention_layers(layers: Sequence[Any]) -> dict[int, Any]:
    return {
        index: layer.attention if isinstance(layer, HybridLayer) else layer
        for index, layer in enumerate(layers)
        if isinstance(layer, CacheLayerMixin)
    }


def with_attention(layers: Sequence[Any], others: dict[int, Any]) -> list[Any]:
    """Has `others` in the places of the attention layers, and shares the recurrent states."""
    made = list(layers)
    for index, other in others.items():
        if isinstance(layers[index], HybridLayer):
            made[index] = copy.copy(layers[index])
            made[index].attention = other
        else:
            made[index] = other
    return made


class MixedCache(Cache):
    """A question about a layer that does not attend is answered by the first one that does."""

    layers: list[Any]
    _calls: Calls

    def _attention_at(self, index: int | None) -> Any:
        layers = self.layers
        layer = layers[index] if index is not None and index < len(layers) else None
        if not isinstance(layer, CacheLayerMixin):
            layer = layers[self._calls.first]
        return layer.attention if isinstance(layer, HybridLayer) else layer

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Gives NaN, in the shape of the new keys. Only the attention function reads the codes."""
        given = self._calls.receive(layer_idx, key_states, value_states)
        return given, given

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._attention_at(layer_idx).get_seq_length()
