"""Gives an empty cache its shapes, which it would otherwise learn from the model's first pass."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, StaticLayer

from ..._base.text import first_line
from ..._device.device import GPU_FAILURES
from ..._step.recorder import UnrecordableError, WithoutKernels
from ..._step.watch import Watch
from .. import compat
from ..recurrent_state import set_counts
from .state import Inputs
from .trial import config_of


class LayerShapes(NamedTuple):
    """Tensors for no sequences: keys and values of no tokens, and recurrent states by index."""

    pair: list[Tensor]
    convolutions: dict[int, Tensor]
    recurrences: dict[int, Tensor]


def _shapes_of(layer: Any) -> LayerShapes:
    pair = (getattr(layer, name, None) for name in ("keys", "values"))
    states = (getattr(layer, name, {}).items() for name in compat.STATE_FIELDS)
    return LayerShapes(
        [vectors[:0, :, :0].clone() for vectors in pair if vectors is not None],
        *({index: x[:0].clone() for index, x in found if x is not None} for found in states),
    )


@contextmanager
def _refusing_errors() -> Iterator[None]:
    """The prompt then runs eagerly, and raises whatever is really wrong."""
    try:
        yield
    except (UnrecordableError, MemoryError, *GPU_FAILURES):
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {first_line(error)}"
        raise UnrecordableError(f"its cache could not be set up beforehand ({detail})") from error


def cache_shapes(model: Any, inputs: Inputs) -> list[LayerShapes]:
    """From a pass over two tokens in which our kernels neither run nor are compiled."""
    with _refusing_errors(), ExitStack() as stack, WithoutKernels():  # type: ignore[no-untyped-call]
        stack.callback(Watch(model, config_of).restore)
        cache = DynamicCache(config=model.config)
        given = inputs._replace(cache=cache, positions=None, mask=None, unread=())
        model(**given.arguments(inputs.chosen.new_zeros(1, 2)))
        if reason := compat.why_cache_is_unknown(cache):
            raise UnrecordableError(reason)
        return list(map(_shapes_of, cache.layers))


def _prime(cache: Any, shapes: list[LayerShapes], batch: int) -> None:
    def zeros(like: Tensor) -> Tensor:
        return like.new_zeros(batch, *like.shape[1:])

    for index, (pair, convolutions, recurrences) in enumerate(shapes):
        layer = cache.layers[index] if index < len(cache.layers) else None
        if pair and not isinstance(layer, StaticLayer):
            cache.update(*map(zeros, pair), index)
        elif pair and layer is not None and layer.keys is None:
            layer.lazy_initialization(*map(zeros, pair))
        # A state of zeros is what a recurrent layer starts from.
        for number, like in convolutions.items():
            cache.update_conv_state(zeros(like), index, number)
        for number, like in recurrences.items():
            cache.update_recurrent_state(zeros(like), index, number)
    set_counts(cache.layers, 0)


@contextmanager
def primed(cache: Any, shapes: list[LayerShapes], batch: int) -> Iterator[None]:
    """It stays so, unless the block raises."""
    layers = list(cache.layers)
    before = [
        {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(layer).items()}
        for layer in layers
    ]
    try:
        # Tensors made in inference mode could not be written in a later turn outside it.
        with _refusing_errors(), torch.inference_mode(False), torch.no_grad():
            _prime(cache, shapes, batch)
        yield
    except BaseException:
        # These are written in place.
        set_counts(layers, 0)
        cache.layers[:] = layers
        for layer, attributes in zip(layers, before, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)
        raise
