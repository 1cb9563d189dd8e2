"""Runs many forward passes of one model side by side, and holds them at the modules of interest.

Each pass is a coroutine, so whatever a model hands from layer to layer stays in that pass's own
variables, and nothing here has to know of it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from inspect import signature
from typing import Any

from greenlet import getcurrent, greenlet
from torch import nn

Arguments = tuple[Any, ...]


@contextmanager
def wrapping_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `wrapper` is called in its place, with the module's own before the arguments.

    Not a hook: torch picks the method before those run, and the class may change meanwhile.
    """
    own = vars(module).get("forward")

    def forward(*args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs) if own else type(module).forward(module, *args, **kwargs)

    try:
        vars(module)["forward"] = partial(wrapper, forward)
        yield
    finally:
        vars(module).pop("forward", None)
        if own:
            vars(module)["forward"] = own


class Lockstep(ExitStack):
    """When it closes, unfinished passes are abandoned, and the modules are as they were."""

    def __init__(self, passes: Sequence[Callable[[], object]], stops: Iterable[nn.Module]) -> None:
        """`stops` should be in about the order in which the model calls them."""
        super().__init__()
        self._passes = [greenlet(each) for each in passes]
        self._ranks = {module: rank for rank, module in enumerate(dict.fromkeys(stops))}
        self._waiting: dict[int, tuple[nn.Module, Arguments]] = {}

    def stops(self) -> Iterator[nn.Module]:
        """Each module at which passes are waiting. `resume` them before asking for the next."""
        for module in self._ranks:
            self._hold_at(module)
        for each in self._passes:
            each.gr_context = copy_context()
            self.callback(each.throw)
        self.resume(range(len(self._passes)))
        while self._waiting:
            # Passes part ways among experts that are modules of their own. The hindmost go first.
            yield min((module for module, _ in self._waiting.values()), key=self._ranks.__getitem__)

    def calls(self, module: nn.Module) -> dict[int, Arguments]:
        """By the number of each pass that waits there."""
        return {i: call for i, (at, call) in sorted(self._waiting.items()) if at is module}

    def resume(self, numbers: Iterable[int]) -> None:
        """Let these passes run to their next stops."""
        for number in numbers:
            self._waiting.pop(number, None)
            self._passes[number].switch()

    def _hold_at(self, module: nn.Module) -> None:
        parameters = signature(type(module).forward)

        def hold(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (current := getcurrent()) in self._passes:
                call = parameters.bind(module, *args, **kwargs).args[1:]
                self._waiting[self._passes.index(current)] = module, call
                current.parent.switch()  # type: ignore[union-attr]
            return forward(*args, **kwargs)

        self.enter_context(wrapping_forward(module, hold))
