"""Takes over one of transformers' caches for the recorded steps, and hands it back afterwards.

Meanwhile keys and values lie in tensors that are written in place, and the length is on the device.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, StaticLayer

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.float_attention import float_attention, serves_heads
from ..._ops.latent_attention import serves_latents
from ..._step.absorbing import expanded_attention
from ..._step.recorder import UnrecordableError
from ..._step.tape import Ref
from .. import compat
from ..attention import (
    HeldAttention,
    Settings,
    held_window,
    plain_window,
    scoring_of,
    serving,
    unserved_feature,
)
from ..recurrent_state import RecurrentState, set_counts

# A key and a value. One such slot among thousands shows in bfloat16, and float16 does not overflow.
_LITTER = (1, 64)


class ForeignAttentionError(UnrecordableError):
    """The model's own attention has to run, so it needs every position in a slot of its own."""


def _is_filled(layer: Any) -> bool:
    keys = getattr(layer, "keys", None)
    return keys is not None and keys.dim() == 4


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    """Whether they are one tensor, or views that are alike."""
    if one is None or other is None:
        return one is other
    return one.untyped_storage() is other.untyped_storage() and Ref.of(0, one) == Ref.of(0, other)


def _is_last_rows(mask: Any, whole: Any) -> bool:
    if not (isinstance(mask, Tensor) and isinstance(whole, Tensor) and mask.dim() == 4):
        return mask is whole
    return whole.dim() == 4 and _is_same(mask, whole[:, :, -mask.shape[2] :])


def _window_of(layer: Any, final_length: int) -> int:
    """How many positions it keeps, or 0 for all."""
    if not layer.is_sliding:
        return 0
    if not isinstance(layer, StaticLayer):
        return int(layer.sliding_window)
    # One that is smaller than its window knows only its own size.
    return layer.max_cache_len if layer.max_cache_len < final_length else 0


class _Stored:
    """One layer's keys and values. Position p is in slot `p % capacity`."""

    def __init__(self, layer: Any, own_attention: bool, final_length: int) -> None:
        self.layer, self.window = layer, _window_of(layer, final_length)
        self._is_static = isinstance(layer, StaticLayer)
        self._own_attention = own_attention
        self.most = layer.max_cache_len if self._is_static and not self.window else None
        # The keys and the values, once they have left the layer.
        self.pair: list[Tensor] = []
        if self.most and own_attention and layer.keys.is_contiguous():
            self.pair = [layer.keys, layer.values]

    def _moved(self, old: Tensor, first: int, held: int, capacity: int) -> Tensor:
        """`old` holds positions from `first` on, in order."""
        # The model's own attention multiplies even what is masked, so that must not be NaN.
        make = old.new_empty if self._own_attention else old.new_zeros
        new = make(*old.shape[:2], capacity, old.shape[3])
        start = max(first, held - capacity)
        while start < held:
            slot = start % capacity
            count = min(held - start, capacity - slot)
            new[:, :, slot : slot + count] = old[:, :, start - first : start - first + count]
            start += count
        return new

    def reserve(self, held: int, capacity: int, widest: int) -> None:
        if self._own_attention and 0 < self.window <= capacity:
            # A step's last token must not overwrite what its first attends to.
            capacity = self.window + widest - 1
        if self.pair:
            if capacity > self.pair[0].shape[2]:
                count = min(held, self.pair[0].shape[2])
                latest = (self._latest(old, held, count) for old in self.pair)
                self.pair = [self._moved(old, held - count, held, capacity) for old in latest]
            return
        layer = self.layer
        first = max(0, held - layer.keys.shape[2])
        self.pair = [self._moved(old, first, held, capacity) for old in (layer.keys, layer.values)]
        if not self._is_static:
            # Its memory is given up, but its shape stays for `kind`.
            layer.keys, layer.values = (old[:, :, :0].clone() for old in (layer.keys, layer.values))

    @staticmethod
    def _latest(stored: Tensor, held: int, count: int) -> Tensor:
        slot, capacity = (held - count) % stored.shape[2], stored.shape[2]
        if slot + count <= capacity:
            return stored[:, :, slot : slot + count]
        return torch.cat([stored[:, :, slot:], stored[:, :, : slot + count - capacity]], dim=2)

    def hand_back(self, held: int) -> None:
        if not self.pair:
            return
        layer = self.layer
        if not self._is_static:
            count = min(held, self.window - 1) if self.window else held
            layer.keys, layer.values = (
                self._latest(x, held, count).contiguous() for x in self.pair
            )
        elif layer.keys is not self.pair[0]:
            count = min(held, layer.keys.shape[2])
            for own, new in zip((layer.keys, layer.values), self.pair, strict=True):
                own[:, :, :count] = self._latest(new, held, count)
        compat.set_length(layer, held)
        self.pair = []


class _InPlace:
    """Comes before a layer's own class while a step is recorded."""

    is_compileable = True
    _stepping: "FloatStepping"
    _stored: _Stored

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        return self._stepping.update(self._stored, keys, values)

    def get_seq_length(self) -> Tensor:
        return self._stepping.length[0]

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._stepping.capacity, 0


@cache
def _in_place_class(layer_class: Any) -> Any:
    return type(layer_class.__name__, (_InPlace, layer_class), {})


class FloatStepping:
    """A `Stepping` for state.py.

    With `own_attention`, our kernel must serve every layer: it then writes the cache too, and a
    sliding layer is a ring. Otherwise the model sees what a static cache would show it.
    """

    def __init__(
        self,
        cache: Any,
        length: Tensor,
        held: int,
        final_length: int,
        own_attention: bool,
        capacity_for: Callable[[int], int],
    ) -> None:
        if reason := compat.why_cache_is_unknown(cache):
            raise UnrecordableError(reason)
        self._original, self.length, self._capacity_for = cache, length, capacity_for
        self.capacity, self._own_attention = 0, own_attention
        self._stored = {
            index: _Stored(layer, own_attention, final_length)
            for index, layer in enumerate(cache.layers)
            if _is_filled(layer)
        }
        if any(int(stored.layer.get_seq_length()) != held for stored in self._stored.values()):
            raise UnrecordableError("its cache's layers do not hold one key for each token")
        self._most = min((s.most for s in self._stored.values() if s.most), default=None)
        self._recurrent = RecurrentState(list(cache.layers), has_attention=bool(self._stored))
        # Which positions are not padding; and the same again, if the model is given it.
        self.keep: Tensor | None = None
        self.given_mask: Tensor | None = None
        self._unwritten: dict[_Stored, tuple[Tensor, Tensor]] = {}
        self._windows: list[tuple[Any, int | None]] = []
        self._tokens = 1

    @property
    def can_go_back(self) -> bool:
        return not self._recurrent.tensors()

    @property
    def wants_mask(self) -> bool:
        """`generate` drops one of all ones, and OPT would then make its own, on the host.

        Attention gets that one for nothing, but a recurrent layer would multiply by it.
        """
        return not self._recurrent.tensors()

    @property
    def kind(self) -> object:
        floats = [
            (index, s.window, s.layer.keys, s.layer.values) for index, s in self._stored.items()
        ]
        return (
            *(
                (i, w, k.dtype, v.dtype, k.shape[:2], k.shape[3], v.shape[3])
                for i, w, k, v in floats
            ),
            *self._recurrent.kind,
        )

    def tensors(self) -> list[Tensor]:
        pairs = (tensor for stored in self._stored.values() for tensor in stored.pair)
        return [*pairs, *self._recurrent.tensors()]

    def capacity_for(self, positions: int) -> int:
        return self._most or self._capacity_for(positions)

    def reserve(self, positions: int, coming: int = 1, widest: int = 1) -> int:
        if self._most is not None and positions > self._most:
            raise ValueError(
                f"the cache holds {self._most} tokens, and is full; "
                "make a larger one, or lower max_new_tokens"
            )
        capacity = self.capacity if positions <= self.capacity else self.capacity_for(positions)
        for stored in self._stored.values():
            stored.reserve(positions - coming, capacity, widest)
        self.capacity = capacity
        return capacity

    def restart(self, capacity_for: Callable[[int], int]) -> None:
        """Nothing reads a slot beyond the length, so only recurrent states need clearing."""
        self._capacity_for = capacity_for
        for tensor in self._recurrent.tensors():
            tensor.zero_()

    def finish(self, positions: int, written: int = 0) -> None:
        for stored in self._stored.values():
            stored.hand_back(positions)
        self._recurrent.finish(positions)

    def widest_window(self, capacity: int) -> int:
        """Of those that slide within that many positions; 0 if none does."""
        return max((s.window for s in self._stored.values() if s.window < capacity), default=0)

    def litter(self, held: int) -> None:
        """Fill the slots that transformers' own cache would not show to the next step."""
        for stored in self._stored.values():
            first = max(0, held - stored.window + 1) if stored.window else 0
            for whole, value in zip(stored.pair, _LITTER, strict=True):
                whole[:, :, :first] = whole[:, :, held + 1 :] = value

    # The rest serves the model's code, while it is recorded.

    @contextmanager
    def step(self, keep: Tensor, given_mask: Tensor | None, tokens: int = 1) -> Iterator[Any]:
        self.keep, self.given_mask, self._tokens = keep, given_mask, tokens
        made = copy.copy(self._original)
        made.layers = list(made.layers)
        for index, stored in self._stored.items():
            layer = made.layers[index] = object.__new__(_in_place_class(stored.layer.__class__))
            vars(layer).update(vars(stored.layer), _stepping=self, _stored=stored)
        self._recurrent.detach_counts(made.layers, self.length)
        with serving(self):
            yield made
        if self._unwritten:
            raise ForeignAttentionError("it does not use transformers' attention interface")

    def held_attention(self, keep: Tensor) -> HeldAttention:
        last = self.length - 1

        def attend(index: int, query: Tensor, settings: Settings) -> Tensor:
            stored = self._stored[index]
            scoring = scoring_of(query, settings, held_window(stored.window))
            output: Tensor = float_attention(query, *stored.pair, last, keep, *scoring)
            return output

        return attend

    def update(self, stored: _Stored, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        if keys.shape[2] != self._tokens or stored in self._unwritten:
            raise UnrecordableError("it caches more than one key for a token")
        if self._own_attention:
            self._unwritten[stored] = keys, values
        else:
            for whole, new in zip(stored.pair, (keys, values), strict=True):
                whole.index_copy_(2, self.length, new)
        return tuple(stored.pair)

    def note_mask(self, mask: Any, settings: Settings) -> None:
        # The kernel hides what `keep` does, so the mask must hide no other padding, and no less.
        is_padded_alike = _is_same(settings.get("attention_mask"), self.given_mask)
        self._windows.append((mask, plain_window(settings) if is_padded_alike else None))

    def _window(self, stored: _Stored, mask: Any) -> int | None:
        """None unless the mask is one of those noted, and means what the kernel can do."""
        windows = {window for noted, window in self._windows if _is_last_rows(mask, noted)}
        window = windows.pop() if len(windows) == 1 else None
        if window is None:
            return None
        # A sliding layer forgets older keys even where the mask lets them through, but only
        # between passes.
        kept = min(filter(None, (window, stored.window)), default=0)
        return kept if kept == window or self._tokens == 1 else None

    def _attend_to_latents(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor:
        """For keys and values that the model made from what it has just cached."""
        stored, tokens = self._unwritten.popitem()
        latents, rotary_keys = stored.pair
        scale, _, softcap = scoring_of(query, settings, 0)
        is_plain = self._window(stored, mask) == 0 and not softcap and settings.get("s_aux") is None
        is_alike = all(x.dtype == query.dtype for x in (*tokens, *stored.pair))
        fits = latents.shape[1] == 1 and serves_latents(latents.shape[3], rotary_keys.shape[3])
        if not (is_plain and is_alike and fits and query.shape[2] == tokens[0].shape[2]):
            raise ForeignAttentionError("its attention is of a kind that our kernel lacks")
        state = (*stored.pair, self.length, self.keep)
        output: Tensor = expanded_attention(query, key, value, *tokens, *state, scale)
        return output

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor | None:
        pairs = self._stored.values()
        stored = next((s for s in pairs if s.pair[0] is key and s.pair[1] is value), None)
        if stored is None and len(self._unwritten) == 1 and not unserved_feature(module, settings):
            return self._attend_to_latents(query, key, value, mask, settings)
        window = None if stored is None else self._window(stored, mask)
        # Layers that share keys may get only the last queries.
        skipped = self._tokens - query.shape[2]
        if (
            stored is None
            or window is None
            or unserved_feature(module, settings)
            or not (0 <= skipped < self._tokens and (stored not in self._unwritten or not skipped))
            or not query.dtype == key.dtype == value.dtype
            or query.dtype not in FLOAT_DTYPES
            or not (serves_heads(key.shape[3]) and serves_heads(value.shape[3]))
        ):
            if self._own_attention:
                raise ForeignAttentionError("its attention is of a kind that our kernel lacks")
            return None
        sinks = settings.get("s_aux")
        length = self.length + skipped if skipped else self.length
        output: Tensor = float_attention(
            *(query, key, value, length, self.keep, *scoring_of(query, settings, window)),
            None if sinks is None else sinks.to(query.dtype),
            *self._unwritten.pop(stored, ()),
        )
        return output


def _drawn_from(vectors: Tensor, held: int, count: int, generator: torch.Generator) -> Tensor:
    if not held:
        shape = (*vectors.shape[:2], count, vectors.shape[3])
        return torch.randn(shape, generator=generator, device="cpu").to(vectors)
    # Those at the end are never padding.
    latest = torch.arange(held - count, held, device=vectors.device).clamp(min=0)
    return vectors.index_select(2, latest)


def float_miniature(cache: Any, positions: int, final_length: int) -> Any:
    """An independent dynamic cache like this one, with that many of its latest keys, if any."""
    small, generator = DynamicCache(), torch.Generator().manual_seed(0)
    small.layer_class_to_replicate = None
    for layer in cache.layers:
        if not _is_filled(layer):
            small.layers.append(copy.deepcopy(layer))
            continue
        window = _window_of(layer, final_length)
        held = min(int(layer.get_seq_length()), layer.keys.shape[2])
        count = min(positions, window - 1) if window else positions
        pair = [
            _drawn_from(vectors, held, count, generator) for vectors in (layer.keys, layer.values)
        ]
        if isinstance(layer, DynamicLayer):
            made = copy.deepcopy(layer, {id(layer.keys): pair[0], id(layer.values): pair[1]})
        else:
            made = compat.dynamic_layer(window, layer)
            made.update(*pair)
        compat.set_length(made, positions)
        small.layers.append(made)
    set_counts(small.layers, positions)
    return small
