"""A float weight that stays in its checkpoint until it is needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._nn.packed_module import frozen
from .._nn.weight_view import ReadOnlyWeight


class UnreadWeight(ReadOnlyWeight):
    """Any use of it reads it again. `read` gives it on the host, in the checkpoint's dtype."""

    read: Callable[[], Tensor]
    _is_param = True

    def __new__(
        cls, read: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> "UnreadWeight":
        weight = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.read = read
        return weight

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<unread weight of shape {list(self.shape)} on {self.device}>"

    def _decoded(self) -> Tensor:
        return self.read().to(self.dtype).to(self.device)

    def _detached(self) -> Tensor:
        return UnreadWeight(self.read, self.shape, self.dtype, self.device)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding and isinstance(table := args[1], UnreadWeight):
            # A table may take gigabytes, and only these rows of its mapped file are touched.
            rows = func(args[0].cpu(), table.read(), *args[2:], **kwargs or {})
            return rows.to(table.dtype).to(table.device)
        return super().__torch_function__(func, types, args, kwargs)


def values_of(weight: Tensor) -> Tensor:
    """To read them once, wherever they are and in whichever dtype."""
    return weight.read() if isinstance(weight, UnreadWeight) else weight.detach()


@contextmanager
def weights_at_hand(module: nn.Module) -> Iterator[None]:
    """Holds the module's own unread weights in memory meanwhile."""
    own: dict[str, Any] = module._parameters
    unread = {name: weight for name, weight in own.items() if isinstance(weight, UnreadWeight)}
    try:
        own.update({name: frozen(p._decoded()) for name, p in unread.items()})
        yield
    finally:
        own.update(unread)
