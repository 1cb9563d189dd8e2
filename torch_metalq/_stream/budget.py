"""An expert budget: as a user writes it, and divided into pools of equal slots.

A slot holds one expert. Each layer draws on one pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Protocol

from .._base.amounts import Amount, Budget, parse_amount
from .._base.text import format_bytes

_FORMS = "a number of bytes, a size such as 4GB or 512MiB, or a share of the experts such as 50%"

NOT_PACKED = (
    "an expert budget needs a model that is stored packed, because experts are read from its file "
    "as they are. Use a GGUF file, or save this model once with `torch-metalq quantize`."
)

# Far below Metal's limit on any Mac, and below the 2**31 elements at which MPS ops go wrong.
MOST_BUFFER_BYTES = 1 << 30


def parse_budget(amount: Amount) -> Budget:
    return parse_amount(amount, f"the expert budget must be {_FORMS}")


class Sized(Protocol):
    experts: int
    slot_bytes: int


@dataclass(frozen=True)
class PoolPlan:
    layers: tuple[int, ...]
    experts: int
    slot_bytes: int
    slots: int = 0

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def buffer_count(self) -> int:
        return -(-self.slots // max(1, MOST_BUFFER_BYTES // self.slot_bytes))


def whole_bytes(layers: Sequence[Sized]) -> int:
    return sum(layer.experts * layer.slot_bytes for layer in layers)


def least_bytes(layers: Sequence[Sized], top_k: int) -> int:
    return top_k * max(layer.slot_bytes for layer in layers)


def _check_budget(layers: Sequence[Sized], top_k: int, budget: int) -> None:
    if budget < (least := least_bytes(layers, top_k)):
        raise ValueError(
            f"an expert budget of {format_bytes(budget)} is too small: the minimum is {least} "
            f"bytes ({format_bytes(least)}), for the {top_k} experts that a token uses in one layer"
        )


def _pool(layers: Sequence[Sized], members: Sequence[int]) -> PoolPlan:
    experts = sum(layers[member].experts for member in members)
    return PoolPlan(tuple(sorted(members)), experts, max(layers[m].slot_bytes for m in members))


def _share(pools: Sequence[PoolPlan], top_k: int, budget: int) -> list[PoolPlan]:
    """Each gets a token's experts, and then the same share of its others."""
    spare = budget - sum(top_k * pool.slot_bytes for pool in pools)
    wanted = max(1, spare, sum((pool.experts - top_k) * pool.slot_bytes for pool in pools))
    shared = [replace(p, slots=top_k + (p.experts - top_k) * spare // wanted) for p in pools]
    left = budget - sum(pool.nbytes for pool in shared)
    for index, pool in enumerate(shared):
        more = min(left // pool.slot_bytes, pool.experts - pool.slots)
        shared[index] = replace(pool, slots=pool.slots + more)
        left -= more * pool.slot_bytes
    return shared


def _split(layers: Sequence[Sized], pool: PoolPlan, top_k: int) -> list[PoolPlan]:
    """A layer runs once for each buffer that it uses, so a pool should be one buffer."""
    total = len(pool.layers)
    fitting = max(1, MOST_BUFFER_BYTES * total // pool.nbytes)
    count = min(-(-total // fitting), pool.slots // top_k)
    bounds = pairwise(total * index // count for index in range(count + 1))
    return _share([_pool(layers, pool.layers[a:b]) for a, b in bounds], top_k, pool.nbytes)


def plan_pools(layers: Sequence[Sized], top_k: int, budget: int) -> list[PoolPlan]:
    _check_budget(layers, top_k, budget)
    by_size = sorted(range(len(layers)), key=lambda index: -layers[index].slot_bytes)
    alike = groupby(by_size, lambda index: layers[index].slot_bytes)
    pools = [_pool(layers, list(members)) for _, members in alike]
    # Near the minimum there is no room for a pool of each size, so small experts use larger slots.
    while sum(top_k * pool.slot_bytes for pool in pools) > budget:
        pools[-2:] = [_pool(layers, pools[-2].layers + pools[-1].layers)]
    return [part for pool in _share(pools, top_k, budget) for part in _split(layers, pool, top_k)]
