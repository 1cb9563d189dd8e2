"""What a transformers model with packed layers must answer differently from its usual class."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from .._nn.packed_module import PackedModule
from .._quantize.patch import unpack_model
from .saving import Saving

_Item = TypeVar("_Item")


def _led_by(items: Iterator[_Item], leads: Callable[[_Item], bool]) -> Iterator[_Item]:
    """The first item that `leads`, if any does, and then the others in their order."""
    passed = []
    for item in items:
        if leads(item):
            yield item
            break
        passed.append(item)
    yield from passed
    yield from items


def _begins_with_float(module: nn.Module) -> bool:
    return next(
        (p.is_floating_point() for p in module._parameters.values() if p is not None), False
    )


def token_tables(model: Any) -> nn.ModuleList:
    """The embedding, and the head if there is one."""
    return nn.ModuleList(
        filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    )


class PackedModel(Saving):
    """Comes before the model's usual class, in a subclass of the same name.

    Much code takes `next(model.parameters()).dtype` for the model's, so a float one comes first.
    """

    _usual_class: ClassVar[type]
    # What a pickle calls, with that class, for an empty model of this one.
    _unpickled: ClassVar[Callable[[type], Any]]
    # Whether another transformers model holds this one.
    _is_inner = False

    # PEFT's `prepare_model_for_kbit_training` goes by a list of methods. This is the one mark on
    # it that nothing else reads: it turns checkpointing on, and leaves the dtype as it is.
    hqq_quantized = True

    # transformers refuses these for any quantised model, but packed layers follow a cast.
    half = nn.Module.half
    float = nn.Module.float

    @property
    def dtype(self: Any) -> torch.dtype:
        for module in self.modules():
            if isinstance(module, PackedModule):
                return module._dtype
            for parameter in module._parameters.values():
                if parameter is not None and parameter.is_floating_point():
                    return parameter.dtype  # type: ignore[no-any-return]
        raise ValueError(f"this {type(self).__name__} has no weights, and so no dtype")

    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        count: int = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        # By parameter, the values that it has beyond the bytes that were counted.
        more: dict[int, int] = {}
        for module in self.modules():
            if isinstance(module, PackedModule) and not only_trainable:
                is_counted = not (exclude_embeddings and isinstance(module, nn.Embedding))
                for name in module._formats:
                    packed = module._packed(name)
                    # Streamed experts are not among the parameters.
                    size = packed.numel() if name in module._parameters else 0
                    more.setdefault(id(packed), is_counted * (module._view(name).numel() - size))
        return count + sum(more.values())

    def resize_token_embeddings(
        self: Any,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As transformers' own. Tables that change size turn into float, ready to be trained."""
        rows = len(self.get_input_embeddings().weight)
        wanted = rows if new_num_tokens is None else new_num_tokens
        if wanted != rows or wanted % (pad_to_multiple_of or 1):
            unpack_model(token_tables(self))
        usual = super().resize_token_embeddings  # type: ignore[misc]
        return usual(new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        usual = super().named_parameters(*args, **kwargs)  # type: ignore[misc]
        return _led_by(usual, lambda item: item[1].is_floating_point())

    def named_modules(
        self, memo: Any = None, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Module]]:
        """A module that holds the model finds its parameters this way, and passes a `memo`."""
        usual = super().named_modules(memo, *args, **kwargs)  # type: ignore[misc]
        if memo is None or self._is_inner:
            yield from usual
        elif own := next(usual, None):
            yield own
            is_led = _begins_with_float(own[1])
            yield from _led_by(usual, lambda item: is_led or _begins_with_float(item[1]))

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if "_usual_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was made at run time.
        return type(self)._unpickled, (self._usual_class,), self.__getstate__()
