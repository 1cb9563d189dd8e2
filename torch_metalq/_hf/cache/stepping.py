"""One-token steps on a QuantKVCache, in a form that can be recorded once and then replayed."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..._ops.attention import Scoring, kv_attention
from ..._ops.cache import PackedCache, kv_append
from ..attention import Settings, plain_window
from ..compat import CacheLayerMixin
from . import masks
from .calls import Calls
from .layer import PackedLayer

# After a growth the step is planned again, which takes as long as several tokens.
_LEAST_GROWTH = 512


def check_filled(layers: Sequence[PackedLayer]) -> None:
    if any(layer.is_empty for layer in layers):
        raise ValueError("a step can be recorded only on a QuantKVCache that holds a prompt")


class _SteppingLayer(CacheLayerMixin):
    """Writes to a `PackedLayer`'s tensors, at a position that it is told and does not advance."""

    is_empty = False

    def __init__(self, layer: PackedLayer, length: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layer, self._length = layer, length
        self.window, self.is_sliding = layer.window, layer.is_sliding
        self.batch_size, self.is_initialized = layer.batch_size, True
        self._nan = layer.nan_like(layer.packed.key_mean[:, :, None])

    def _at(self, length: Tensor) -> PackedCache:
        packed: PackedCache = self._layer.packed
        return packed._replace(length=length)

    def make_room(self, keys: Tensor, values: Tensor) -> None:
        if keys.shape != self._nan.shape:
            raise ValueError(
                f"a recorded step takes one token, with keys of shape {list(self._nan.shape)}; "
                f"got {list(keys.shape)}"
            )

    def nan_like(self, keys: Tensor) -> Tensor:
        return self._nan

    def can_write_alone(self, tokens: int) -> bool:
        return True

    def write(self, keys: Tensor, values: Tensor, keep: None) -> Tensor:
        length: Tensor = kv_append(*self._at(self._length), keys, values, None)
        return length

    def attend_written(
        self, length: Tensor, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> Tensor:
        out: Tensor = kv_attention(*self._at(length), queries, sinks, *scoring)
        return out

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """It is never empty."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._layer.update(key_states, value_states)

    def get_seq_length(self) -> Any:
        return self._length[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return 0, 0

    def get_max_length(self) -> int:
        return -1


class _SteppingCalls(Calls):
    def __init__(self, config: Any, layers: Sequence[_SteppingLayer], device: torch.device) -> None:
        super().__init__(config, layers)
        self._unused = masks.hiding_nothing(layers[0].batch_size, 1, device)
        self._made = {window: self._unused.clone() for window in self._masks}

    def _reduce_mask(self, settings: Settings) -> tuple[tuple[int, ...], Tensor, None]:
        window = plain_window(settings)
        if window is None:
            masks.refuse_mask("a recorded step whose mask has blocks, chunks or other overlays")
        # A model may make a mask that none of its layers uses.
        return (window,), self._made.get(window, self._unused), None


class _SteppingCache(Cache):
    def __init__(self, layers: Sequence[PackedLayer], config: Any, length: Tensor) -> None:
        stepping = [_SteppingLayer(layer, length) for layer in layers]
        super().__init__(layers=[*stepping])
        self._calls = _SteppingCalls(config, stepping, length.device)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        given = self._calls.receive(layer_idx, key_states, value_states)
        return given, given

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        self._calls.expect_mask()
        return self.layers[0].get_mask_sizes(query_length)  # type: ignore[union-attr]


class Stepping:
    """`length` counts the positions before a step's token, and the caller advances it.

    From the first step until `finish`, the QuantKVCache itself must not be used.
    """

    def __init__(self, layers: Sequence[PackedLayer], config: Any, length: Tensor) -> None:
        check_filled(layers)
        if length.shape != (1,) or length.dtype != torch.int64:
            raise ValueError(f"length must be int64 [1], got {length.dtype} {list(length.shape)}")
        self._layers = layers
        # What the model is given.
        self.cache: Cache = _SteppingCache(layers, config, length)
        # One recording serves all caches of a kind, whatever their capacities and contents.
        self.kind: Hashable = tuple(layer.kind for layer in layers)

    def tensors(self) -> list[Tensor]:
        """All that a step reads or writes but `length`, each once. `reserve` may replace some."""
        found = {
            id(tensor): tensor
            for layer in self._layers
            for tensor in layer.packed
            if tensor is not layer.packed.length
        }
        return list(found.values())

    def reserve(self, positions: int) -> int:
        """Makes room for so many positions, and says how many there is now room for."""
        room = sys.maxsize
        for layer in self._layers:
            layer.check_room(positions)
            layer.grow(positions, _LEAST_GROWTH)
            if not layer.wraps:
                room = min(room, layer.capacity)
            elif layer.is_compileable:
                room = min(room, layer.get_max_length())
        return room

    def finish(self, positions: int) -> None:
        """The cache now holds so many positions. One more step than that may have run."""
        for layer in self._layers:
            layer.note_written(positions + 1)
            layer.rewind(positions)
