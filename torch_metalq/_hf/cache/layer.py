"""One layer's packed keys and values: how they are stored, grow, and are attended to."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._ops.attention import Scoring
from ..._ops.cache import PackedCache, kv_append
from ..compat import CacheLayerMixin
from .coding import Tables, key_statistics
from .seen import Codes, FloatPrompt, Seen

# A step reads the whole cache anyway, so one copy in this many steps costs next to nothing.
_LEAST_GROWTH = 128
# Spare slots stay under one in this many, which keeps the promised saving.
_GROWTH_DIVISOR = 64
# A sliding layer's slots beyond its window: the queries served in place, and how far `crop` goes.
RING_SLACK = 64

_MPS_CAN_ASSERT = torch.__version__ >= "2.13"

_BY_SLOT = ("key_codes", "value_codes", "scales")
_BY_ROW = (*_BY_SLOT, "key_mean", "key_gain")

_LONE_TOKEN = (
    "a padded row began with a single token, which is too few for QuantKVCache to centre its keys "
    "on, so they are stored less exactly; pass a longer first prompt, or another prefill_chunk_size"
)


@dataclass(frozen=True)
class CacheSettings:
    key_bits: int
    value_bits: int
    # None for a cache that grows.
    most_tokens: int | None
    exact_prompt: bool


class PackedLayer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, settings: CacheSettings, tables: Tables, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._settings, self._tables, self.window = settings, tables, window
        self.is_sliding, self.is_compileable = window > 0, settings.most_tokens is not None
        self.packed: Any = None
        self._nan: Any = None
        # Where the present `generate` will stop, if that is known. Growth goes no further.
        self.final_length = 0
        self.is_empty = True
        # Whether padding may have left a row with too few tokens for its keys' statistics.
        self._has_short_rows = False
        # The length, on the host. None if only the device knows it, as after a compiled step.
        self.count: int | None = 0
        # Positions before this are known to have been overwritten in the ring.
        self._oldest = 0
        self._slack = RING_SLACK

    @property
    def nbytes(self) -> int:
        return sum(getattr(self.packed, name).nbytes for name in _BY_ROW) if self.packed else 0

    @property
    def has_statistics(self) -> bool:
        return not (self.is_empty or self._has_short_rows)

    @property
    def capacity(self) -> int:
        slots: int = self.packed.scales.shape[2]
        return slots

    @property
    def wraps(self) -> bool:
        """Whether it is a ring at its full size, which never needs to grow again."""
        return self.window > 0 and self.capacity == self.window + self._slack

    @property
    def kind(self) -> Hashable:
        """All that the operators of a step depend on, but the capacity."""
        packed, settings = self.packed, self._settings
        shapes = packed.key_mean.shape, packed.centroids.shape
        return settings.key_bits, settings.value_bits, self.window, self.device, *shapes

    def nan_like(self, keys: Tensor) -> Tensor:
        """For the model, in place of float keys and values, so that computing on them shows."""
        nan: Tensor = self._nan.expand(keys.shape)
        return nan

    def miniature(self, positions: int, generator: torch.Generator) -> "PackedLayer":
        """A small layer of the same kind, holding random keys around this one's mean."""
        twin = PackedLayer(replace(self._settings, most_tokens=None), self._tables, self.window)
        mean, gain = self.packed.key_mean, self.packed.key_gain
        shape = 2, *mean.shape[:2], positions, mean.shape[2]
        keys, values = torch.randn(shape, generator=generator, device="cpu").to(self.device)
        keys, values = (x.to(self._nan.dtype) for x in (keys + mean[:, :, None], values))
        twin.make_room(keys, values)
        twin.packed.key_mean.copy_(mean)
        twin.packed.key_gain.copy_(gain)
        twin._advance(twin.write(keys, values, None), positions)
        return twin

    def _capacity_for(self, tokens: int, least_growth: int = _LEAST_GROWTH) -> int:
        capacity = self._settings.most_tokens
        if capacity is None:
            capacity = tokens + max(least_growth, tokens // _GROWTH_DIVISOR)
            if tokens <= self.final_length:
                capacity = min(capacity, self.final_length)
        return min(capacity, self.window + self._slack) if self.window else capacity

    def _adopt(self, packed: PackedCache) -> None:
        self.packed, self.is_initialized = packed, True
        self.batch_size, self.device = len(packed.scales), packed.scales.device
        if self.is_compileable and not torch.compiler.is_compiling():
            for tensor in packed:
                torch._dynamo.mark_static_address(tensor)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        (batch, heads, tokens, size), device = key_states.shape, key_states.device
        if value_states.shape != key_states.shape:
            raise ValueError(
                "QuantKVCache needs keys and values of one shape, got "
                f"{list(key_states.shape)} and {list(value_states.shape)}"
            )
        slots = batch, heads, self._capacity_for(tokens)
        key_bits, value_bits = self._settings.key_bits, self._settings.value_bits
        # Tensors made in inference mode could not be written in a later turn outside it.
        with torch.inference_mode(False):
            packed = PackedCache(
                torch.empty(*slots, size * key_bits // 8, dtype=torch.uint8, device=device),
                torch.empty(*slots, size * value_bits // 8, dtype=torch.uint8, device=device),
                torch.empty(*slots, 2, dtype=torch.float32, device=device),
                torch.zeros(1, dtype=torch.int64, device=device),
                *self._tables.on(device, size),
                torch.zeros(batch, heads, size, dtype=torch.float32, device=device),
                torch.ones(batch, heads, size, dtype=torch.float32, device=device),
            )
            self._nan = key_states.new_full((), torch.nan)
        self._adopt(packed)

    def grow(self, needed: int, least_growth: int = _LEAST_GROWTH) -> None:
        held = self.capacity
        if needed <= held or (capacity := self._capacity_for(needed, least_growth)) <= held:
            return
        # A ring wraps only at its full size, so every position is still in its own slot.
        larger = {}
        with torch.inference_mode(False):
            for name in _BY_SLOT:
                old = getattr(self.packed, name)
                larger[name] = old.new_empty(*old.shape[:2], capacity, old.shape[3])
                larger[name][:, :, :held] = old
        self._adopt(self.packed._replace(**larger))

    def _in_ring_of(self, capacity: int, length: Tensor) -> PackedCache:
        """A copy with so many slots. `length` is that of the positions that it holds."""
        packed: PackedCache = self.packed
        held, moved = self.capacity, {}
        positions = length + torch.arange(-min(held, capacity), 0, device=self.device)
        for name in _BY_SLOT:
            old = getattr(packed, name)
            moved[name] = old.new_zeros(*old.shape[:2], capacity, old.shape[3])
            moved[name][:, :, positions % capacity] = old[:, :, positions % held]
        return packed._replace(**moved)

    def set_slack(self, slack: int, length: Tensor) -> None:
        """A prompt's steps need more slots beyond a window than are worth keeping afterwards."""
        if not self.window or slack == self._slack:
            return
        if self.wraps or self.capacity > self.window + slack:
            with torch.inference_mode(False):
                self._adopt(self._in_ring_of(self.window + slack, length))
        self._slack = slack

    def make_room(self, keys: Tensor, values: Tensor) -> None:
        batch, heads, tokens, _ = keys.shape
        fits = self.is_initialized and self.packed.key_mean.shape[:2] == (batch, heads)
        if not (fits and self.device == keys.device):
            if not self.is_empty:
                raise ValueError(
                    f"the cache holds a batch of {self.batch_size} on {self.device}, but got one "
                    f"of {batch} on {keys.device}; reset() it, or use batch_repeat_interleave"
                )
            self.lazy_initialization(keys, values)
        most = self._settings.most_tokens
        if most is not None and torch.compiler.is_compiling():
            # Before torch 2.13, MPS cannot assert. An overflow there gives NaN.
            if not keys.is_mps or _MPS_CAN_ASSERT:
                fits = self.packed.length[0] + tokens <= most
                torch._assert_async(fits, "the QuantKVCache is full")
            self.count = None
            return
        needed = self.get_seq_length() + tokens
        self.check_room(needed)
        self.grow(needed)

    def check_room(self, tokens: int) -> None:
        most = self._settings.most_tokens
        if most is not None and tokens > most:
            raise ValueError(
                f"the cache holds {most} tokens, but this call may need {tokens}; "
                "raise max_cache_len, or lower max_new_tokens"
            )

    def note_written(self, end: int) -> None:
        """Positions before `end` have taken their slots, whether or not they come to count."""
        self._oldest = max(self._oldest, end - self.capacity)

    def write(self, keys: Tensor, values: Tensor, keep: Tensor | None) -> Tensor:
        """Encodes `[batch, heads, tokens, D]` past the end. They count after `attend_written`."""
        if self.count is not None and self.window:
            self.note_written(self.count + keys.shape[2])
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        length: Tensor = kv_append(*self.packed, keys, values, keep)
        return length

    def _advance(self, length: Tensor, tokens: int) -> None:
        # An interrupt in here leaves the count to the device.
        count, self.count, self.is_empty = self.count, None, False
        if self.is_compileable:
            self.packed.length.copy_(length)
        else:
            self.packed = self.packed._replace(length=length)
        if count is not None:
            self.count = count + tokens

    def can_write_alone(self, tokens: int) -> bool:
        """Whether new keys can be stored before their queries are known."""
        if self.is_empty:
            return False
        return tokens == 1 or not (self._has_short_rows or (self.wraps and tokens > RING_SLACK))

    def attend_written(
        self, length: Tensor, queries: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> tuple[Tensor, Seen]:
        """`length` is what `write` gave."""
        seen = Codes(self.packed._replace(length=length))
        out = seen.attend(queries, sinks, scoring)
        self._advance(length, queries.shape[2])
        return out, seen

    def _fit_keys(self, queries: Tensor, keys: Tensor, keep: Tensor | None) -> None:
        """Sets the mean and gain of each row that has stored nothing but padding so far."""
        packed, held = self.packed, None
        if self.is_empty:
            self._has_short_rows = keep is not None
        elif not self._has_short_rows:
            return
        else:
            is_used = torch.arange(self.capacity, device=self.device) < packed.length
            held = (is_used & (packed.scales[..., 0] >= 0)).sum(-1, keepdim=True)
            if not torch.compiler.is_compiling():
                counts = held[:, 0, 0].tolist()
                self._has_short_rows = 0 in counts
                if 1 in counts:
                    warnings.warn(_LONE_TOKEN, RuntimeWarning, stacklevel=1)
        fitted = key_statistics(queries.detach(), keys.detach(), keep)
        for stored, new in zip((packed.key_mean, packed.key_gain), fitted, strict=True):
            stored.copy_(new if held is None else new.where(held == 0, stored))

    def _extended(self, keys: Tensor, values: Tensor, keep: Tensor | None) -> Codes:
        """A copy of the ring with more tokens, which here would overwrite what they attend to."""
        packed = self._in_ring_of(self.capacity + keys.shape[2], self.packed.length)
        return Codes(
            packed._replace(length=kv_append(*packed, keys.detach(), values.detach(), keep))
        )

    def write_and_attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        keep: Tensor | None,
        sinks: Tensor | None,
        scoring: Scoring,
    ) -> tuple[Tensor, Seen]:
        """For a prompt whose queries decide how its keys are stored, or that overruns a ring."""
        self._fit_keys(queries, keys, keep)
        seen: Seen
        if self.is_empty and self._settings.exact_prompt:
            seen = FloatPrompt(keys, values, keep)
        elif self.wraps and keys.shape[2] > RING_SLACK:
            seen = self._extended(keys, values, keep)
        else:
            return self.attend_written(self.write(keys, values, keep), queries, sinks, scoring)
        out = seen.attend(queries, sinks, scoring)
        for first in range(0, keys.shape[2], self.capacity):
            part = slice(first, first + self.capacity)
            piece = keys[:, :, part]
            length = self.write(piece, values[:, :, part], None if keep is None else keep[:, part])
            self._advance(length, piece.shape[2])
        return out, seen

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a QuantKVCache's layers are filled through the cache, by its model")

    def offset(self) -> Any:
        """The length, without waiting for the device."""
        if self.is_empty:
            return 0
        if self.is_compileable and (torch.compiler.is_compiling() or self.count is None):
            return self.packed.length[0].clone()
        return self.count

    def get_seq_length(self) -> Any:
        if torch.compiler.is_compiling():
            return self.offset()
        if self.count is None:
            self.count = int(self.packed.length)
        return self.count

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """No float keys, and so none from the end on."""
        return 0, self._settings.most_tokens or self.get_seq_length() + query_length

    def get_max_length(self) -> int:
        return self._settings.most_tokens or -1

    @property
    def slots(self) -> list[Tensor]:
        return [getattr(self.packed, name) for name in _BY_SLOT]

    def restore_slots(self, slots: list[Tensor]) -> None:
        """From a copy that was made at the present length."""
        copies = {name: tensor.clone() for name, tensor in zip(_BY_SLOT, slots, strict=True)}
        self._adopt(self.packed._replace(**copies))
        # No more than this is sure, since a step may have run ahead.
        self._oldest = max(0, self.get_seq_length() + 1 - self.window) if self.wraps else 0

    def side_by_side(self, rows: Sequence[tuple["PackedLayer", int, int]]) -> "PackedLayer":
        """A new one of this kind. Each row is a layer, an index in its batch, and a length.

        That many of the row's latest positions end where the longest row does, after padding.
        """
        made = PackedLayer(self._settings, self._tables, self.window)
        held = max(length for _, _, length in rows)
        _, heads, size = self.packed.key_mean.shape
        like = self._nan.expand(len(rows), heads, held, size)
        made.lazy_initialization(like, like)
        for slots in made.slots:
            slots.zero_()
        made.packed.scales[..., 0] = -1
        for place, (layer, index, length) in enumerate(rows):
            latest = torch.arange(-min(length, self.window or length), 0, device=self.device)
            here, there = (held + latest) % made.capacity, layer.get_seq_length() + latest
            there %= layer.capacity
            for new, old in zip(made.slots, layer.slots, strict=True):
                new[place][:, here] = old[index][:, there]
            made.packed.key_mean[place] = layer.packed.key_mean[index]
            made.packed.key_gain[place] = layer.packed.key_gain[index]
        made.rewind(held)
        made._oldest = max(0, held - self.window) if self.window else 0
        return made

    def can_rewind(self, length: int) -> bool:
        if not self.window or self.is_empty:
            return True
        self.note_written(self.get_seq_length())
        return not length or max(0, length + 1 - self.window) >= self._oldest

    def check_rewind(self, length: int) -> None:
        if not self.can_rewind(length):
            raise ValueError(
                f"cannot crop to {length} tokens: a sliding layer keeps only {RING_SLACK} beyond "
                f"its window, so it can go back to {self._oldest + self.window - 1}"
            )

    def rewind(self, length: int) -> None:
        self.count, self.is_empty = length, length == 0
        self._oldest = self._oldest if length else 0
        if self.is_initialized and self.is_compileable:
            self.packed.length.fill_(length)
        elif self.is_initialized:
            self.packed = self.packed._replace(length=torch.full_like(self.packed.length, length))

    def crop(self, tokens_to_remove: int) -> None:
        length = cropped_length(self.get_seq_length(), tokens_to_remove)
        self.check_rewind(length)
        self.rewind(length)

    def reset(self) -> None:
        self.rewind(0)
        self.final_length = 0
        if not self.is_compileable:
            self.packed, self.is_initialized = None, False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keeps those rows, however many they are."""
        if self.is_empty:
            return
        rows = beam_idx.to(self.device)
        with torch.inference_mode(False):
            changed = {name: getattr(self.packed, name).index_select(0, rows) for name in _BY_ROW}
        if self.is_compileable and len(changed["scales"]) == self.batch_size:
            # A compiled step has recorded the addresses.
            for name, tensor in changed.items():
                getattr(self.packed, name).copy_(tensor)
        else:
            self._adopt(self.packed._replace(**changed))


def cropped_length(held: int, tokens: int) -> int:
    """A negative count removes that many. A positive one keeps them, as older releases meant it."""
    return min(held, int(tokens)) if tokens > 0 else max(0, held + int(tokens))
