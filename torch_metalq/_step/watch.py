"""Notices any change to a model that a recording of it could depend on.

A recording reads weights where they lie, so their contents need no watching. All else that a
forward method can see is an attribute of some module or config, or inside one.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, starmap
from operator import attrgetter, call, is_, itemgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

# The attribute in which a model holds its recordings.
RECORDINGS = "_metalq_recordings"

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, set)
# No forward pass looks at these.
_UNSEEN = {
    *(name for name in vars(nn.Module()) if "hook" in name),
    "_non_persistent_buffers_set",
    "generation_config",
    RECORDINGS,
} - {"_forward_hooks", "_forward_pre_hooks"}


def _values(container: Any) -> Collection[Any]:
    values: Collection[Any] = container.values() if isinstance(container, dict) else container
    return values


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and now == then)


def _are_same(now: Sequence[Any], then: Sequence[Any]) -> bool:
    return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_is_same, now, then)))


def _is_alike(now: Any, then: Any) -> bool:
    """Whether both are tensors, which only their contents could tell apart."""
    facts = attrgetter("__class__", "shape", "dtype", "device", "layout")
    return isinstance(now, Tensor) and isinstance(then, Tensor) and facts(now) == facts(then)


def _seen_attributes(model: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(model).copy().items() if name not in _UNSEEN}


def _restore_items(box: dict[Any, Any], now: dict[Any, Any], then: dict[Any, Any]) -> str | None:
    """`now` and `then` are the part of `box` that is watched. Gives a key that had changed."""
    changed = [key for key in now | then if not _is_same(now.get(key, box), then.get(key, box))]
    for key in changed:
        if key in then:
            box[key] = then[key]
        else:
            del box[key]
    return str(changed[0]) if changed else None


class Watch:
    """It holds neither the model nor its `__dict__`, so the model can hold it without a cycle."""

    def __init__(self, model: nn.Module, get_settings: Callable[[nn.Module], Any]) -> None:
        """`get_settings` gives any further object whose attributes a module reads, or None."""
        self._model, self._own = ref(model), _seen_attributes(model)
        self._modules = list(model.modules())[1:]
        found = (get_settings(module) for module in (model, *self._modules))
        owners = [*self._modules, *{id(s): s for s in found if s is not None}.values()]
        self._attributes = [vars(owner) for owner in owners]
        names = [[name for name in state if name not in _UNSEEN] for state in self._attributes]
        self._getters = [itemgetter(*seen, seen[0]) for seen in names]
        own = self._own.values()
        self._containers = list(self._nested(chain(own, *self._picked()), set()))
        self._contents = [_values(container) for container in self._containers if container]
        self._classes = list({type(module) for module in (model, *self._modules)})

        self._sizes, self._objects = self._measure(), self._look(model)
        tensors = (value for value in self._objects if isinstance(value, Tensor))
        self._tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._places = self._locate()
        self._copies = [(box, box.copy()) for box in (*self._attributes, *self._containers)]

    def _picked(self) -> Iterator[tuple[Any, ...]]:
        return map(call, self._getters, self._attributes)

    def _nested(self, values: Any, seen: set[int]) -> Iterator[Any]:
        for value in values:
            if isinstance(value, _CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                yield value
                yield from self._nested(_values(value), seen)

    def _measure(self) -> list[int]:
        return [*map(len, self._attributes), *map(len, self._containers)]

    def _look(self, model: nn.Module) -> list[Any]:
        return [
            *chain.from_iterable(_seen_attributes(model).items()),
            type(model),
            *chain.from_iterable(self._picked()),
            *chain.from_iterable(self._contents),
            *map(type, self._modules),
            *(kind.forward for kind in self._classes),
        ]

    def _locate(self) -> list[object]:
        return [*map(Tensor.data_ptr, self._tensors), *map(Tensor.size, self._tensors)]

    def replaced_tensors(self, model: nn.Module) -> list[Tensor] | None:
        """Those that have given way to others like them; or None, if anything else has changed."""
        try:
            sizes, objects = self._measure(), self._look(model)
        except (KeyError, RuntimeError):
            # An attribute has gone, or another thread is adding one.
            return None
        if (sizes, len(objects), self._locate()) != (self._sizes, len(self._objects), self._places):
            return None
        if all(map(is_, objects, self._objects)):
            return []
        pairs = [pair for pair in zip(objects, self._objects, strict=True) if not _is_same(*pair)]
        if not pairs:
            # Such as a name that was put back as an equal string. The next look is then quick.
            self._objects = objects
        return [then for _, then in pairs] if all(starmap(_is_alike, pairs)) else None

    def is_unchanged(self, model: nn.Module) -> bool:
        return self.replaced_tensors(model) == []

    def restore(self) -> str | None:
        """Undo every change to an attribute, and give the name of one that had changed."""
        changed = None
        if (model := self._model()) is not None:
            changed = _restore_items(vars(model), _seen_attributes(model), self._own)
        for box, copy in self._copies:
            now, then = list(_values(box)), list(_values(copy))
            if box == copy if isinstance(box, set) else _are_same(now, then):
                continue
            if isinstance(box, dict):
                key = _restore_items(box, box.copy(), copy)
                changed = changed or key
            else:
                changed = changed or f"a {type(box).__name__}"
                box.clear()
                (box.extend if isinstance(box, list) else box.update)(copy)
        return changed
