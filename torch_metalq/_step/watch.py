"""Notices any change to a model that a recording of it could depend on.

A recording reads weights where they lie, so their contents need no watching. All else that a
forward method can see is an attribute of some module or config, or inside one.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from operator import call, is_, itemgetter
from typing import Any

from torch import Tensor, nn

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (dict, list, set)
# Every module has these, and no forward pass looks at them.
_UNSEEN = {
    *(name for name in vars(nn.Module()) if "hook" in name),
    "_non_persistent_buffers_set",
} - {"_forward_hooks", "_forward_pre_hooks"}


def _values(container: Any) -> Collection[Any]:
    values: Collection[Any] = container.values() if isinstance(container, dict) else container
    return values


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and now == then)


def _are_same(now: Sequence[Any], then: Sequence[Any]) -> bool:
    return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_is_same, now, then)))


class Watch:
    """It holds no reference to the model itself, so it can be kept for as long as that lives."""

    def __init__(self, model: nn.Module, get_settings: Callable[[nn.Module], Any]) -> None:
        """`get_settings` gives any further object whose attributes a module reads, or None."""
        self._modules = list(model.modules())[1:]
        found = (get_settings(module) for module in (model, *self._modules))
        owners = [*self._modules, *{id(s): s for s in found if s is not None}.values()]
        self._attributes = [vars(owner) for owner in owners]
        names = [[name for name in state if name not in _UNSEEN] for state in self._attributes]
        self._getters = [itemgetter(*seen, seen[0]) for seen in names]
        own = self._own_values(model)
        self._containers = list(self._nested(chain(own, *self._picked()), set()))
        self._contents = [_values(container) for container in self._containers if container]
        self._classes = list({type(module) for module in (model, *self._modules)})

        self._sizes, self._objects = self._measure(), self._look(model)
        self._tensors = [value for value in self._objects if isinstance(value, Tensor)]
        self._addresses = self._locate()
        self._copies = [(box, box.copy()) for box in (*self._attributes, *self._containers)]

    @staticmethod
    def _own_values(model: nn.Module) -> list[Any]:
        """Others of the model's own attributes, such as a bound method, may lead back to it."""
        kinds = (*_PLAIN, *_CONTAINERS, Tensor)
        return [
            v for name, v in vars(model).items() if isinstance(v, kinds) and name not in _UNSEEN
        ]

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
            *self._own_values(model),
            *chain.from_iterable(self._picked()),
            *chain.from_iterable(self._contents),
            *map(type, self._modules),
            *(kind.forward for kind in self._classes),
        ]

    def _locate(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def is_unchanged(self, model: nn.Module) -> bool:
        try:
            is_same = self._measure() == self._sizes and _are_same(self._look(model), self._objects)
        except (KeyError, RuntimeError):
            # An attribute has gone, or another thread is adding one.
            return False
        return is_same and self._locate() == self._addresses

    def restore(self) -> str | None:
        """Undo every change to an attribute, and give the name of one that had changed."""
        changed = None
        for box, copy in self._copies:
            now, then = list(_values(box)), list(_values(copy))
            if box == copy if isinstance(box, set) else _are_same(now, then):
                continue
            if isinstance(box, dict):
                names = [
                    name for name, value in box.items() if not _is_same(value, copy.get(name, box))
                ]
                changed = changed or str(next(iter(names), "an attribute"))
                for name in box.keys() - copy.keys():
                    del box[name]
                box.update(copy)
            else:
                changed = changed or f"a {type(box).__name__}"
                box.clear()
                (box.extend if isinstance(box, list) else box.update)(copy)
        return changed
