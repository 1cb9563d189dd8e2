"""What the architectures with recurrent layers between their attention layers share."""

from dataclasses import replace

from torch import Tensor

from ..._gguf import GgufError
from .weights import Placement, Transform


def as_filter(placement: Placement) -> Placement:
    """A short convolution's weight, which the model holds as `[channels, 1, taps]`."""
    channels, _, taps = placement.shape
    return replace(
        placement, shape=(channels, taps), model_shape=placement.shape, is_packable=False
    )


def without_suffix(placement: Placement) -> Placement:
    """A few tensors' names end in neither `.weight` nor `.bias`."""
    return replace(placement, names=(placement.names[0].removesuffix(".weight"),))


def as_decay(placement: Placement) -> Placement:
    """The model holds the logarithm of each head's rate of decay, and a file minus that rate."""
    placement = without_suffix(placement)

    def to_model(decay: Tensor) -> Tensor:
        if not (decay <= 0).all():
            raise GgufError(f"{placement.names[0]} should hold negative numbers")
        return (-decay).log()

    return replace(placement, transform=Transform(to_model, lambda logs: -logs.exp()))
