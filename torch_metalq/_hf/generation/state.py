"""All that changes from one recorded step to the next. It lies on the device."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._step.recorder import UnrecordableError
from ..cache import QuantKVCache
from .float_cache import FloatStepping


class _Unread(Tensor):
    """Stands for a tensor that `generate` passes to every step, though only a prompt needs it."""

    argument: str

    @classmethod
    def named(cls, argument: str) -> Self:
        made = torch.empty(0, device="cpu").as_subclass(cls)
        made.argument = argument
        return made

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        used = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        raise UnrecordableError(f"each step is given {used.argument}")


class Inputs(NamedTuple):
    """What the model's next step would be given."""

    # int64 [2, batch]: the tokens, and a row that is the chooser's own.
    chosen: Tensor
    cache: Any
    # How many positions that holds.
    held: int
    # And the most that it will come to hold.
    final_length: int
    # The tokens' position ids, if the model takes any.
    positions: Tensor | None
    # [batch, held + 1], if the model is given one.
    mask: Tensor | None
    cache_name: str
    # Those of its arguments that are not tensors.
    constants: tuple[tuple[str, Any], ...]
    # The names of any further tensors. A step that so much as looks at one is not recorded.
    unread: tuple[str, ...] = ()

    def arguments(self) -> dict[str, Any]:
        tensors = {"position_ids": self.positions, "attention_mask": self.mask}
        return {
            **dict(self.constants),
            **{name: _Unread.named(name) for name in self.unread},
            **{name: tensor for name, tensor in tensors.items() if tensor is not None},
            "input_ids": self.chosen[0, :, None],
            self.cache_name: self.cache,
        }


class Stepping(Protocol):
    """A cache in the form that recorded steps need, with its length on the device."""

    @property
    def kind(self) -> object:
        """Equal for two exactly when one recording can serve both."""

    @property
    def can_go_back(self) -> bool:
        """Whether `finish` can leave the last step out."""

    @property
    def wants_mask(self) -> bool:
        """Whether the model should be given one even if it hides nothing."""

    def tensors(self) -> list[Tensor]:
        """All that a step reads or writes but the length. `reserve` may replace some."""

    def reserve(self, positions: int) -> int:
        """Makes room for so many positions, and says how many there is now room for."""

    def step(self, keep: Tensor, given_mask: Tensor | None) -> AbstractContextManager[Any]:
        """Gives the cache for one call of the model. `keep` is False at padding."""

    def finish(self, positions: int) -> None:
        """The caller's cache now holds so many positions."""


class State:
    """Making one changes nothing. From `reserve` until its stepping finishes, it has the cache."""

    def __init__(
        self, inputs: Inputs, own_attention: bool, capacity_for: Callable[[int], int]
    ) -> None:
        self._inputs, self.held = inputs, inputs.held
        device, positions = inputs.chosen.device, inputs.positions
        # The length and then the position ids, so that one launch advances them all.
        self._counters = torch.empty(
            1 + (0 if positions is None else positions.numel()), dtype=torch.int64, device=device
        )
        self._counters[:1].fill_(inputs.held)
        if positions is not None:
            self._counters[1:].copy_(positions.flatten())
        self._first_counts: list[int] | None = None
        length = self._counters[:1]
        self.stepping: Stepping = (
            inputs.cache._stepping(length, capacity_for)
            if isinstance(inputs.cache, QuantKVCache)
            else FloatStepping(
                inputs.cache, length, inputs.held, inputs.final_length, own_attention, capacity_for
            )
        )
        self._keep = torch.empty(inputs.chosen.shape[1], 0, dtype=torch.bool, device=device)

    @property
    def kind(self) -> object:
        """Equal for two states exactly when one recording can serve both."""
        inputs = self._inputs
        shapes = (inputs.chosen.shape, getattr(inputs.positions, "shape", None))
        return (
            self.stepping.kind,
            inputs.chosen.device,
            shapes,
            inputs.mask is None,
            inputs.constants,
            inputs.unread,
        )

    @property
    def capacity(self) -> int:
        return self._keep.shape[1]

    @property
    def floats(self) -> FloatStepping:
        """For when the model's own attention runs, which only a float cache allows."""
        assert isinstance(self.stepping, FloatStepping)
        return self.stepping

    def counts(self) -> list[int]:
        """The counters, on the host. Only the first call waits for the device."""
        if self._first_counts is None:
            now = self._counters.tolist()
            self._first_counts = [count - now[0] for count in now]
        return [count + self.held for count in self._first_counts]

    def tensors(self) -> list[Tensor]:
        return [self._counters, self._inputs.chosen, self._keep, *self.stepping.tensors()]

    def reserve(self) -> None:
        """Room for the next token, and for many more."""
        needed, mask = self.held + 1, self._inputs.mask
        # Tensors made in inference mode could not be written in a later turn outside it.
        with torch.inference_mode(False), torch.no_grad():
            capacity = self.stepping.reserve(needed)
            self._keep = self._keep.new_ones(len(self._keep), capacity)
            if mask is not None:
                self._keep[:, : mask.shape[1]] = mask

    def _gives_mask(self, model: Any) -> bool:
        takes_one = "attention_mask" in inspect.signature(model.forward).parameters
        return self._inputs.mask is not None or (self.stepping.wants_mask and takes_one)

    def step(self, model: Any) -> Tensor:
        """The model's own code on this state, which is what gets recorded. Gives the logits."""
        positions = self._inputs.positions
        positions = None if positions is None else self._counters[1:].view(positions.shape)
        mask = self._keep if self._gives_mask(model) else None
        with self.stepping.step(self._keep, mask) as cache:
            inputs = self._inputs._replace(cache=cache, positions=positions, mask=mask)
            logits: Tensor = model(**inputs.arguments(), return_dict=True).logits
        self._counters.add_(1)
        return logits[:, -1]
