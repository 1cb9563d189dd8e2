"""An adapter on a stack of packed experts.

PEFT parametrizes the stack as `weight + change` for the length of each call. That sum would decode
every expert, so it is left unevaluated, and the layer adds the change's product to its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .subclasses import DESCRIPTIONS
from .weight_view import ON_PACKED, WeightView


class Factors(NamedTuple):
    """`scale` times the product of these stacks of matrices, which has the weight's shape."""

    stacks: tuple[Tensor, ...]
    scale: float = 1.0

    def product(self, experts: int | slice) -> Tensor:
        first, *others = (factor[experts] for factor in self.stacks)
        return self.scale * (first @ others[0] if others else first)


class AdaptedWeight(Tensor):
    """Any use of it but a description evaluates the sum."""

    base: WeightView
    change: Factors

    def __new__(cls, base: WeightView, change: Factors) -> "AdaptedWeight":
        weight = cls._make_wrapper_subclass(cls, base.shape, dtype=base.dtype, device=base.device)
        weight.base, weight.change = base, change
        base.is_adapted = True
        return weight

    def _evaluated(self) -> Tensor:
        return self.base._decoded() + self.change.product(slice(None))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._evaluated, (args, kwargs or {}))
        return func(*args, **kwargs)


def _adapted(weight: Any, factors: Sequence[Any], scale: float) -> Any:
    if not isinstance(weight, WeightView) or weight.dim() != 3:
        return NotImplemented
    if not all(type(f) is Tensor and f.dim() == 3 and f.dtype == weight.dtype for f in factors):
        return NotImplemented
    if (*factors[0].shape[:2], factors[-1].shape[2]) != weight.shape:
        return NotImplemented
    return AdaptedWeight(weight, Factors(tuple(factors), scale))


def _plus_product(weight: Any, *factors: Any, alpha: float = 1, **others: Any) -> Any:
    return NotImplemented if others or not factors else _adapted(weight, factors, alpha)


# One adapter comes as its two factors. Several come as their sum.
ON_PACKED[torch.baddbmm] = ON_PACKED[Tensor.add] = _plus_product


def _into_tiles(ids: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor]:
    """Each entry's row among tiles that hold one expert's entries each, and each tile's expert."""
    chosen = ids == torch.arange(experts, device=ids.device)[:, None]
    counts = chosen.cumsum(1)
    tiles = (counts[:, -1] + height - 1) // height
    ends = tiles.cumsum(0)
    rows = (ends - tiles)[ids] * height + counts.gather(0, ids[None])[0] - 1
    # Enough for any ids, so that nothing waits for a GPU.
    most = torch.arange((len(ids) + experts * (height - 1)) // height, device=ids.device)
    return rows, (most[:, None] >= ends[:-1]).sum(1)


def change_product(weight: AdaptedWeight, x: Tensor, ids: Tensor) -> Tensor:
    """What the change adds to `grouped_linear`, except that it gives dropped entries any value."""
    factors, experts = weight.change.stacks, weight.shape[0]
    if not weight.base.transposed:
        factors = tuple(factor.mT for factor in reversed(factors))
    entries = (x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)).flatten(0, 1)
    owners, rows = ids.flatten().long().clamp(0, experts - 1), None
    # Half an expert's mean share, so that padding adds at most half as many rows again.
    height = len(entries) // (2 * experts)
    if height > 1:
        rows, owners = _into_tiles(owners, experts, height)
        padded = entries.new_zeros(len(owners) * height, entries.shape[1])
        y = padded.index_copy(0, rows, entries).unflatten(0, (-1, height))
    else:
        y = entries[:, None]
    for factor in factors:
        y = torch.bmm(y, factor.index_select(0, owners).to(y.dtype))
    y = y.flatten(0, 1) if rows is None else y.flatten(0, 1).index_select(0, rows)
    return torch.unflatten(y, 0, ids.shape) * weight.change.scale
