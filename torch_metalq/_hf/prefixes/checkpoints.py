"""Takes a cache back to an earlier length.

Full attention's keys are simply cut. A recurrent state, and a window that has dropped keys, can go
back only to a *checkpoint*, which is a copy of them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat
from ..cache import QuantKVCache
from ..cache.hybrid import attention_layers
from ..cache.layer import PackedLayer
from ..generation.caches import has_recurrent_layers
from ..recurrent_state import recurrent_tensors


def _pair(layer: Any) -> list[Tensor]:
    return [] if layer.keys is None else [layer.keys, layer.values]


def _nbytes(tensors: Iterable[Tensor]) -> int:
    """A view keeps all of its storage alive."""
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def is_known(cache: Any) -> bool:
    """Whether this file knows all that it holds."""
    if isinstance(cache, QuantKVCache):
        return not compat.records_past(cache.layers)
    layers = attention_layers(getattr(cache, "layers", ())).values()
    return not (compat.why_cache_is_unknown(cache) or any(x.is_compileable for x in layers))


def cache_bytes(cache: Any) -> int:
    if isinstance(cache, QuantKVCache):
        return cache.nbytes
    held = (x for part in (cache, *cache.layers) for x in vars(part).values())
    tensors = [x for x in held if isinstance(x, Tensor)]
    return _nbytes({id(x): x for x in (*tensors, *recurrent_tensors(cache.layers))}.values())


def needs_checkpoints(cache: Any) -> bool:
    return has_recurrent_layers(cache) or any(
        x.is_sliding for x in attention_layers(cache.layers).values()
    )


def _can_cut(layer: Any, length: int) -> bool:
    if isinstance(layer, PackedLayer):
        return layer.can_rewind(length)
    return all(vectors.shape[2] == layer.get_seq_length() for vectors in _pair(layer))


def can_cut(cache: Any, length: int) -> bool:
    """Whether it can go back to so many positions without a checkpoint."""
    if any(getattr(layer, "has_previous_state", {}).get(0) for layer in cache.layers):
        return False
    return all(_can_cut(layer, length) for layer in attention_layers(cache.layers).values())


class Checkpoint(NamedTuple):
    states: list[Tensor]
    # By layer.
    windows: dict[int, list[Tensor]]

    @classmethod
    def of(cls, cache: Any) -> "Checkpoint":
        windows = {
            index: layer.slots if isinstance(layer, PackedLayer) else _pair(layer)
            for index, layer in attention_layers(cache.layers).items()
            if layer.is_sliding
        }
        copies = {index: [x.clone() for x in tensors] for index, tensors in windows.items()}
        return cls([state.clone() for state in recurrent_tensors(cache.layers)], copies)

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, (self.states, *self.windows.values())))


def go_back(cache: Any, length: int, checkpoint: Checkpoint | None) -> None:
    """The checkpoint is that of this length. It stays as it is."""
    windows = checkpoint.windows if checkpoint else {}
    if checkpoint:
        for state, earlier in zip(recurrent_tensors(cache.layers), checkpoint.states, strict=True):
            state.copy_(earlier)
    for index, layer in attention_layers(cache.layers).items():
        if isinstance(layer, PackedLayer):
            layer.rewind(length)
            if index in windows:
                layer.restore_slots(windows[index])
        elif pair := _pair(layer):
            # A dynamic layer never writes to these in place.
            layer.keys, layer.values = windows.get(index) or (x[:, :, :length] for x in pair)
            compat.set_length(layer, length)
