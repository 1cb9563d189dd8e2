"""All that changes from one recorded step to the next. It lies on the device."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._step.recorder import UnrecordableError
from ..attention import serving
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


class State:
    """Making one changes nothing. From `reserve` until `finish`, it has the cache to itself."""

    def __init__(
        self, inputs: Inputs, own_attention: bool, capacity_for: Callable[[int], int]
    ) -> None:
        self._inputs, self._capacity_for, self.held = inputs, capacity_for, inputs.held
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
        self._stepping: Any = (
            inputs.cache._stepping(length)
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
            self._stepping.kind,
            inputs.chosen.device,
            shapes,
            inputs.mask is None,
            inputs.constants,
            inputs.unread,
        )

    @property
    def can_go_back(self) -> bool:
        """Whether `finish` can leave the last step out."""
        return not isinstance(self._stepping, FloatStepping) or self._stepping.can_go_back

    @property
    def capacity(self) -> int:
        return self._keep.shape[1]

    @property
    def next_capacity(self) -> int:
        """What `reserve` would give a float cache."""
        capacity: int = self._stepping.capacity_for(self.held + 1)
        return capacity

    def counts(self) -> list[int]:
        """The counters, on the host. Only the first call waits for the device."""
        if self._first_counts is None:
            now = self._counters.tolist()
            self._first_counts = [count - now[0] for count in now]
        return [count + self.held for count in self._first_counts]

    def tensors(self) -> list[Tensor]:
        return [self._counters, self._inputs.chosen, self._keep, *self._stepping.tensors()]

    def reserve(self) -> None:
        """Room for the next token, and for many more."""
        needed, mask = self.held + 1, self._inputs.mask
        # Tensors made in inference mode could not be written in a later turn outside it.
        with torch.inference_mode(False), torch.no_grad():
            capacity = self._stepping.reserve(needed)
            if not isinstance(self._stepping, FloatStepping):
                capacity = min(capacity, self._capacity_for(needed))
            self._keep = self._keep.new_ones(len(self._keep), capacity)
            if mask is not None:
                self._keep[:, : mask.shape[1]] = mask

    def finish(self, held: int) -> None:
        self._stepping.finish(held)

    def widest_window(self) -> int:
        """Of a float cache's layers that would slide before it grows."""
        window: int = self._stepping.widest_window(self.next_capacity)
        return window

    def litter(self) -> None:
        """Fill those slots of a float cache that the next step has no business to read."""
        self._stepping.litter(self.held)

    def _gives_mask(self, model: Any) -> bool:
        """`generate` drops one of all ones, and OPT would then make its own, on the host.

        Attention gets that one for nothing, but a recurrent layer would multiply by it.
        """
        only_attends = isinstance(self._stepping, FloatStepping) and self._stepping.can_go_back
        takes_one = "attention_mask" in inspect.signature(model.forward).parameters
        return self._inputs.mask is not None or (only_attends and takes_one)

    def step(self, model: Any) -> Tensor:
        """The model's own code on this state, which is what gets recorded. Gives the logits."""
        inputs, stepping = self._inputs, self._stepping
        positions = inputs.positions
        inputs = inputs._replace(
            cache=stepping.cache,
            positions=None if positions is None else self._counters[1:].view(positions.shape),
            mask=self._keep if self._gives_mask(model) else None,
        )
        if isinstance(stepping, FloatStepping):
            stepping.keep, stepping.given_mask = self._keep, inputs.mask
            with serving(stepping):
                logits: Tensor = model(**inputs.arguments(), return_dict=True).logits
            stepping.check_step()
        else:
            logits = model(**inputs.arguments(), return_dict=True).logits
        self._counters.add_(1)
        return logits[:, -1]
