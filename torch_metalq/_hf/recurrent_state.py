"""The convolution and recurrent states in a cache's layers, which transformers writes in place."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from . import compat


def recurrent_tensors(layers: Iterable[Any]) -> Iterator[Tensor]:
    """Layer by layer. A count of tokens is among them, and alone has no dimensions."""
    for layer in layers:
        for name in compat.RECURRENT_FIELDS:
            value = getattr(layer, name, None)
            values = value.values() if isinstance(value, dict) else [value]
            yield from (tensor for tensor in values if isinstance(tensor, Tensor))


def set_counts(layers: Iterable[Any], positions: int) -> None:
    for count in map(compat.recurrent_count, layers):
        if count is not None:
            count.fill_(positions)


class RecurrentState:
    """As recorded steps see it.

    Where a cache has attention too, the layers' own counts repeat its length. So they are set once
    at the end, and not by a launch at each step.
    """

    def __init__(self, layers: Sequence[Any], has_attention: bool = True) -> None:
        self._layers = {i: x for i, x in enumerate(layers) if list(recurrent_tensors([x]))}
        counts = enumerate(map(compat.recurrent_count, layers if has_attention else ()))
        self._counts = {index: count for index, count in counts if count is not None}

    def tensors(self) -> list[Tensor]:
        return [
            tensor
            for index, layer in self._layers.items()
            for tensor in recurrent_tensors([layer])
            if tensor is not self._counts.get(index)
        ]

    @property
    def kind(self) -> tuple[Hashable, ...]:
        return tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in self.tensors())

    def detach_counts(self, layers: list[Any], length: Tensor) -> None:
        """Gives one step's copy of the list of layers counts that nothing keeps."""
        for index in self._counts:
            layers[index] = compat.with_recurrent_count(layers[index], length[0].clone())

    def finish(self, positions: int) -> None:
        for count in self._counts.values():
            count.fill_(positions)
