"""Follows a model's call from the cache's methods to the registered mask and attention functions.

Each layer hands its new keys to `update`, and then its queries to the attention function. The keys
are encoded at the first if that can be done, but they count only once the second has accepted the
call. So a call that is refused or interrupted leaves the layer as it was.

A layer that shares an earlier one's keys calls only the attention function, with what `update` gave
that one.
"""

from copy import deepcopy
from itertools import pairwise
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ..._ops.attention import Scoring
from .. import attention
from ..attention import Settings
from . import masks
from .models import sharing_modes
from .seen import Seen

_NO_FLOAT_KEYS = (
    "a QuantKVCache holds no float keys or values to compute on: either this model does that "
    "outside its attention function, or the cache was made for another model"
)


class _Arrival:
    """A layer's new keys and values, until its attention function is called."""

    def __init__(self, index: int, keys: Tensor, values: Tensor, given: Tensor) -> None:
        self.index, self.keys, self.values = index, keys, values
        # What the model got in their place.
        self.given = given
        # The length with them, if they are already encoded.
        self.length: Tensor | None = None


def _check_untouched(values: Tensor) -> None:
    """In the last layer, where any earlier one's use of what it was given has spread."""
    if not torch.compiler.is_compiling() and values[:, :, -1:].isnan().all():
        raise ValueError(
            f"the last layer's values are NaN. If they are not with a float cache: {_NO_FLOAT_KEYS}"
        )


class Calls:
    def __init__(self, config: Any, layers: dict[int, Any]) -> None:
        """`layers` are those that store keys and values, by their places in the model."""
        attention.adopt_attention(config)
        self.config, self._layers = config, layers
        self.first, self.last = min(layers), max(layers)
        self._masks = {layer.window: masks.CallMask() for layer in layers.values()}
        self._arrival: _Arrival | None = None
        modes = sharing_modes(config)
        self._lenders = {index for index, mode in enumerate(modes) if mode == "store"}
        # How many layers that share keys come after each one, before the next that stores any.
        self._borrowers = {
            index: modes[index:end].count("reuse") for index, end in pairwise([*layers, len(modes)])
        }
        # In the present call: what the lenders were given and saw, with their dtypes and windows.
        self._lent: list[tuple[Tensor, Seen, torch.dtype, int]] = []
        self._borrowers_due, self._latest = 0, self.last
        # From a call's first `update` until its last attention.
        self.is_midway = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Calls":
        # A copy of a cache serves the same model, unless that has just been copied too.
        made = Calls(memo.get(id(self.config), self.config), deepcopy(self._layers, memo))
        made.is_midway = self.is_midway
        return made

    def __reduce__(self) -> NoReturn:
        raise TypeError("a QuantKVCache belongs to a live model, so it cannot be pickled")

    def expect_mask(self) -> None:
        if not torch.compiler.is_compiling():
            # The model's implementation may have been changed since.
            attention.adopt_attention(self.config)
        attention.announce(self)

    def _reduce_mask(self, settings: Settings) -> tuple[tuple[int, ...], Tensor, Tensor | None]:
        """The windows that give this mask, the mask for the model, and the tokens to keep."""
        mask = masks.hiding_nothing(
            settings["batch_size"], settings["q_length"], settings["device"]
        )
        return masks.windows_of(settings), mask, masks.kept_tokens(settings)

    def make_mask(self, settings: Settings) -> Tensor:
        if settings["config"] is not self.config:
            raise ValueError(_NO_FLOAT_KEYS)
        windows, mask, keep = self._reduce_mask(settings)
        for window in windows:
            if window in self._masks:
                self._masks[window].mask, self._masks[window].keep = mask, keep
        return mask

    def receive(self, index: int, keys: Tensor, values: Tensor) -> Tensor:
        """Gives what the model is to pass to its attention function as both keys and values."""
        self.is_midway = True
        # What the model last asked of this cache never led to our mask or attention function.
        if attention.take_announced() is self or (index > self.first and self._arrival is not None):
            raise ValueError(_NO_FLOAT_KEYS)
        if index not in self._layers:
            raise ValueError(
                f"this QuantKVCache was not made for a model whose layer {index} attends"
            )
        if index == self.first:
            self._lent, self._borrowers_due = [], 0
        layer = self._layers[index]
        if index == self.last and layer.is_empty:
            _check_untouched(values)
        # Under autocast, rotary embeddings leave queries and keys wider than the values.
        keys = keys if keys.dtype == values.dtype else keys.to(values.dtype)
        layer.make_room(keys, values)
        arrival = _Arrival(index, keys, values, layer.nan_like(keys))
        made = self._masks[layer.window]
        if made.is_for(keys) and layer.can_write_alone(keys.shape[2]):
            arrival.length = layer.write(keys, values, made.keep_on(keys.device))
        self._arrival = arrival
        attention.announce(self)
        return arrival.given

    def _operands(
        self,
        module: Any,
        query: Tensor,
        dtype: torch.dtype,
        mask: Any,
        window: int,
        settings: Settings,
    ) -> tuple[Tensor, Tensor | None, Scoring]:
        """The queries, the sinks and the scoring of a call that can be served."""
        if feature := attention.unserved_feature(module, settings):
            raise ValueError(f"QuantKVCache does not support {feature}")
        self._masks[window].check(mask)
        sinks = settings.get("s_aux")
        query = query if query.dtype == dtype else query.to(dtype)
        sinks = None if sinks is None else sinks.to(dtype)
        return query, sinks, attention.scoring_of(query, settings, window)

    def _go_on(self) -> None:
        """After a layer has attended."""
        if self._borrowers_due:
            attention.announce(self)
        elif self._latest == self.last:
            self._lent, self.is_midway = [], False
            for each in self._masks.values():
                each.mask = each.keep = None

    def _attend_borrowed(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor | None:
        for given, seen, dtype, window in self._lent:
            if key is given and value is given:
                output = seen.attend(*self._operands(module, query, dtype, mask, window, settings))
                self._borrowers_due -= 1
                self._go_on()
                return output
        # Any other mask belongs to another call, after an interrupt left the announcement behind.
        if masks.hides_nothing(mask):
            raise ValueError(
                "a layer that shares keys and values was given a changed copy of them; with a "
                "QuantKVCache it must be on the same device as the layer that stores them"
            )
        return None

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor | None:
        arrival = self._arrival
        if arrival is None:
            is_due = self._borrowers_due > 0
            return (
                self._attend_borrowed(module, query, key, value, mask, settings) if is_due else None
            )
        layer = self._layers[arrival.index]
        made = self._masks[layer.window]
        if key is not arrival.given or value is not arrival.given:
            if mask is not None and mask is made.mask:
                raise ValueError(_NO_FLOAT_KEYS)
            # An interrupt left the announcement behind, or else the next layer will refuse.
            return None
        self._arrival = None
        dtype = arrival.values.dtype
        query, sinks, scoring = self._operands(module, query, dtype, mask, layer.window, settings)
        if arrival.length is None:
            new = arrival.keys, arrival.values, made.keep_on(query.device)
            output, seen = layer.write_and_attend(query, *new, sinks, scoring)
        else:
            output, seen = layer.attend_written(arrival.length, query, sinks, scoring)
        if arrival.index in self._lenders:
            self._lent = [*self._lent, (key, seen, dtype, layer.window)]
        self._borrowers_due, self._latest = self._borrowers[arrival.index], arrival.index
        self._go_on()
        return cast(Tensor, output)
