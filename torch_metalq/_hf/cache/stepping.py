"""Steps on a QuantKVCache, in a form that can be recorded once and then replayed."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..._ops.attention import Scoring
from ..._ops.cache import PackedCache, kv_append
from ..._step.recorder import UnrecordableError
from ..attention import HeldAttention, Settings, held_window, plain_window, scoring_of
from ..compat import CacheLayerMixin, records_past
from ..recurrent_state import RecurrentState
from . import masks
from .calls import Calls
from .hybrid import MixedCache, attention_layers, with_attention
from .layer import RING_SLACK, PackedLayer
from .seen import Codes, Seen

# After a growth the step is planned again, which takes as long as several tokens.
_LEAST_GROWTH = 512


def check_filled(layers: Iterable[PackedLayer]) -> None:
    if any(layer.is_empty for layer in layers):
        raise ValueError("a step can be recorded only on a QuantKVCache that holds a prompt")


class _SteppingLayer(CacheLayerMixin):
    """Writes to a `PackedLayer`'s tensors, at a position that it is told and does not advance."""

    is_empty = False

    def __init__(self, layer: PackedLayer, length: Tensor, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layer, self._length = layer, length
        self.window, self.is_sliding = layer.window, layer.is_sliding
        self.batch_size, self.is_initialized = layer.batch_size, True
        batch, heads, size = layer.packed.key_mean.shape
        self._shape = [batch, heads, tokens, size]

    def _at(self, length: Tensor) -> PackedCache:
        packed: PackedCache = self._layer.packed
        return packed._replace(length=length)

    def make_room(self, keys: Tensor, values: Tensor) -> None:
        if list(keys.shape) != self._shape:
            raise ValueError(
                f"this recorded step takes keys of shape {self._shape}; got {list(keys.shape)}"
            )

    def nan_like(self, keys: Tensor) -> Tensor:
        return self._layer.nan_like(keys)

    def can_write_alone(self, tokens: int) -> bool:
        return True

    def write(self, keys: Tensor, values: Tensor, keep: None) -> Tensor:
        length: Tensor = kv_append(*self._at(self._length), keys, values, None)
        return length

    def attend_written(
        self, length: Tensor, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> tuple[Tensor, Seen]:
        seen = Codes(self._at(length))
        return seen.attend(queries, sinks, scoring), seen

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
    def __init__(
        self, config: Any, layers: dict[int, _SteppingLayer], device: torch.device, tokens: int
    ) -> None:
        super().__init__(config, layers)
        self._unused = masks.hiding_nothing(layers[self.first].batch_size, tokens, device)
        self._made = {window: self._unused.clone() for window in self._masks}

    def _reduce_mask(self, settings: Settings) -> tuple[tuple[int, ...], Tensor, None]:
        window = plain_window(settings)
        if window is None:
            masks.refuse_mask("a recorded step whose mask has blocks, chunks or other overlays")
        # A model may make a mask that none of its layers uses.
        return (window,), self._made.get(window, self._unused), None


class _SteppingCache(MixedCache):
    def __init__(self, layers: list[Any], calls: Calls) -> None:
        super().__init__(layers=layers)
        self._calls = calls

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        self._calls.expect_mask()
        return 0, 0


class Stepping:
    """`length` counts the positions before a step's token, and the caller advances it.

    From the first step until `finish`, the QuantKVCache itself must not be used.
    """

    # The padding is in the cache.
    wants_mask = False

    def __init__(
        self,
        layers: Sequence[Any],
        config: Any,
        length: Tensor,
        capacity_for: Callable[[int], int] | None,
    ) -> None:
        packed = attention_layers(layers)
        check_filled(packed.values())
        if length.shape != (1,) or length.dtype != torch.int64:
            raise ValueError(f"length must be int64 [1], got {length.dtype} {list(length.shape)}")
        if records_past(layers):
            raise UnrecordableError("its cache records its past")
        self._layers: list[PackedLayer] = [*packed.values()]
        self._length, self._capacity_for = length, capacity_for
        self._recurrent = RecurrentState(layers)
        self.can_go_back = not self._recurrent.tensors()
        self._all, self._config = layers, config
        # One recording serves all caches of a kind, whatever their capacities and contents.
        self.kind: Hashable = (*(layer.kind for layer in self._layers), *self._recurrent.kind)

    @contextmanager
    def step(self, keep: Tensor, given_mask: Tensor | None, tokens: int = 1) -> Iterator[Cache]:
        """The cache to give the model for one step, none of whose tokens is padding."""
        length, packed = self._length, attention_layers(self._all)
        stepping = {index: _SteppingLayer(layer, length, tokens) for index, layer in packed.items()}
        layers = with_attention(self._all, stepping)
        self._recurrent.detach_counts(layers, length)
        yield _SteppingCache(layers, _SteppingCalls(self._config, stepping, length.device, tokens))

    def held_attention(self, keep: Tensor) -> HeldAttention:
        def attend(index: int, query: Tensor, settings: Settings) -> Tensor:
            layer = self._all[index]
            codes = Codes(layer.packed._replace(length=self._length))
            return codes.attend(query, None, scoring_of(query, settings, held_window(layer.window)))

        return attend

    def tensors(self) -> list[Tensor]:
        """All that a step reads or writes but `length`, each once. `reserve` may replace some."""
        found = {
            id(tensor): tensor
            for layer in self._layers
            for tensor in layer.packed
            if tensor is not layer.packed.length
        }
        return [*found.values(), *self._recurrent.tensors()]

    def reserve(self, positions: int, coming: int = 1, widest: int = 1) -> int:
        """Makes room for so many positions, and says how many there is now room for."""
        room = self._capacity_for(positions) if self._capacity_for else sys.maxsize
        for layer in self._layers:
            layer.check_room(positions)
            if layer.wraps:
                layer.note_written(positions - coming)
            layer.set_slack(max(RING_SLACK, widest - 1), self._length)
            layer.grow(positions, _LEAST_GROWTH)
            if not layer.wraps:
                room = min(room, layer.capacity)
            elif layer.is_compileable:
                room = min(room, layer.get_max_length())
        return room

    def finish(self, positions: int, written: int = 0) -> None:
        """The cache now holds so many positions, though steps may have written more."""
        for layer in self._layers:
            layer.note_written(max(positions + 1, written))
            layer.rewind(positions)
            layer.set_slack(RING_SLACK, layer.packed.length)
            layer.note_written(positions)
        self._recurrent.finish(positions)
