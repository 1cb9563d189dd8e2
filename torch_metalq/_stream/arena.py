"""The slots that hold a model's experts, and the order in which experts pass through them.

A wave is the experts of one layer that are in one buffer at one time, and so are run together.
"""

import threading
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.heap import Trimmer
from .._device import device_for
from .budget import PoolPlan, plan_pools
from .files import StoredLayer
from .loaders import Loader, StagedLoader, page_aligned

# In calls of the expert's own layer, so that its place in the cycle of layers does not count.
# _measure/eviction.py compares this policy with LRU, LFU and the best possible.
_HALF_LIFE = 16
# An array, which NumPy need not convert at each use.
_DECAY = np.array(0.5 ** (1 / _HALF_LIFE))
# How much freed memory may gather while decoding, before it is given back.
_BUDGET_PER_SLACK_BYTE = 192
# With more, a growing cache of keys and values keeps faulting in the pages that were given back.
_LOOKS_PER_TOKEN = 2

# Each expert's slot, within one layer.
Placing = dict[int, int]


class Wave(NamedTuple):
    # int32 [E] on the device: each expert's slot in this wave's buffer, or -1.
    slots: Tensor
    # By packed parameter name: uint8 [slots, rows, row_bytes], a strided view into one buffer.
    weights: Mapping[str, Tensor]


class Directory:
    """Which expert is in which slot of a pool, and which to give up. See _measure/eviction.py.

    Experts go by a key that numbers them across the pool's layers. `_holders` alone says what a
    slot holds, so an interruption anywhere leaves it true. A token's few experts are handled in
    plain Python, which beats NumPy once the weights have been through the processor's caches.
    """

    def __init__(self, experts_by_layer: Sequence[int], slots: int) -> None:
        *self._first_keys, self._nobody = accumulate(experts_by_layer, initial=0)
        self._holders = np.full(slots, self._nobody, np.intp)
        self._last_slots = [0] * self._nobody
        # Kept for absent experts too. Empty slots go first.
        self._scores = np.append(np.zeros(self._nobody), -1.0)
        self._layer_scores = np.split(self._scores[:-1], self._first_keys[1:])

    def note_use(self, layer: int, counts: Mapping[int, int], tokens: int) -> None:
        """By the share of tokens that chose each expert, so a prompt counts as one token."""
        own = self._layer_scores[layer]
        scores = np.multiply(own, _DECAY, own).data
        for expert, count in counts.items():
            scores[expert] += count / tokens

    def find(self, layer: int, experts: Iterable[int]) -> Placing:
        """Those that are here."""
        first, holders, last = self._first_keys[layer], self._holders.data, self._last_slots
        return {e: slot for e in experts if holders[slot := last[first + e]] == first + e}

    def vacate(self, count: int, busy: Iterable[int]) -> list[int]:
        scores = self._scores[self._holders]
        for slot in busy:
            scores[slot] = np.inf
        slots = []
        for _ in range(count):
            slots.append(slot := int(scores.argmin()))
            scores[slot] = np.inf
            self._holders[slot] = self._nobody
        return slots

    def forget(self) -> None:
        self._holders[:] = self._nobody

    def settle(self, layer: int, placing: Placing) -> None:
        for expert, slot in placing.items():
            key = self._first_keys[layer] + expert
            self._last_slots[key] = slot
            self._holders[slot] = key


@dataclass
class Traffic:
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


class _Pool:
    def __init__(
        self, plan: PoolPlan, layers: Sequence[StoredLayer], device: torch.device, loader: Loader
    ) -> None:
        self.directory = Directory([layers[index].experts for index in plan.layers], plan.slots)
        self.per_buffer = -(-plan.slots // plan.buffer_count)
        self.buffers = [
            page_aligned(min(self.per_buffer, plan.slots - first), plan.slot_bytes, device)
            for first in range(0, plan.slots, self.per_buffer)
        ]
        self.slots = [slot for buffer in self.buffers for slot in loader.slots_in(buffer)]


class _Tenant:
    """A layer, as it sees its pool."""

    def __init__(self, stored: StoredLayer, pool: _Pool, place: int) -> None:
        self.stored, self.pool, self.place = stored, pool, place
        self._no_slots = array("i", [-1]) * stored.experts
        # One for each buffer. A wave has run, or taken its copy, before its table is filled anew.
        self._tables = [self._no_slots[:] for _ in pool.buffers]
        self._host_waves = [
            Wave(
                torch.frombuffer(table, dtype=torch.int32),
                {name: self._matrix(buffer, name) for name in stored.matrices},
            )
            for table, buffer in zip(self._tables, pool.buffers, strict=True)
        ]

    def _matrix(self, buffer: Tensor, name: str) -> Tensor:
        matrix, start = self.stored.matrices[name], self.stored.starts[name]
        shape, strides = (len(buffer), *matrix.shape[1:]), (buffer.stride(0), matrix.shape[2], 1)
        return buffer.as_strided(shape, strides, buffer.storage_offset() + start)

    def waves(self, placing: Placing, loader: Loader) -> list[Wave]:
        waves: dict[int, Wave] = {}
        tables, per_buffer = self._tables, self.pool.per_buffer
        for expert, slot in placing.items():
            if (buffer := slot // per_buffer) not in waves:
                tables[buffer][:] = self._no_slots
                waves[buffer] = self._host_waves[buffer]
            tables[buffer][expert] = slot % per_buffer
        return [Wave(loader.send(slots), weights) for slots, weights in waves.values()]


def _count_choices(tokens: Sequence[Sequence[int]], experts: int) -> dict[int, int]:
    if len(tokens) > 1:
        named = Counter(chain.from_iterable(tokens))
        return {expert: count for expert, count in named.items() if 0 <= expert < experts}
    # A Counter is slow to set up.
    return {expert: 1 for token in tokens for expert in token if 0 <= expert < experts}


class Arena:
    """The slots on one device. For one thread at a time."""

    def __init__(
        self,
        layers: Sequence[StoredLayer],
        plans: Sequence[PoolPlan],
        top_k: int,
        device: torch.device,
        traffic: Traffic,
    ) -> None:
        self._traffic = traffic
        largest, total = max(p.slot_bytes for p in plans), sum(p.nbytes for p in plans)
        self._hardware, self._known_aborts = device_for(device), 0
        is_gpu = self._hardware.is_gpu
        self._loader = StagedLoader(device, largest, total, top_k) if is_gpu else Loader()
        self._tenants: dict[int, _Tenant] = {}
        for plan in plans:
            pool = _Pool(plan, layers, device, self._loader)
            for place, index in enumerate(plan.layers):
                self._tenants[index] = _Tenant(layers[index], pool, place)

    def _forget_if_aborted(self) -> None:
        """A copy that the GPU dropped has left the wrong bytes in its slot."""
        if (aborts := self._hardware.confirm_work()) != self._known_aborts:
            for tenant in self._tenants.values():
                tenant.pool.directory.forget()
            self._known_aborts = aborts

    def waves(self, layer: int, ids: Tensor) -> Iterator[Wave]:
        """Those that are here go first. Each batch of the others is read during the one before.

        A last batch that can be had at once joins the wave before it.
        """
        tokens = self._loader.begin(ids)
        self._forget_if_aborted()
        tenant = self._tenants[layer]
        stored, pool, directory = tenant.stored, tenant.pool, tenant.pool.directory
        chosen = _count_choices(tokens, stored.experts)
        directory.note_use(tenant.place, chosen, len(tokens))
        ready = directory.find(tenant.place, chosen)
        # In the file's order.
        absent = sorted(chosen.keys() - ready.keys())
        self._traffic.hits += len(ready)

        room, most = len(pool.slots), self._loader.batch
        if len(chosen) > room:
            most = min(most, -(-room // 2))
        while absent:
            count = min(len(absent), most, room - len(ready))
            batch, absent = absent[:count], absent[count:]
            vacated = directory.vacate(count, busy=ready.values())
            slots = [pool.slots[slot] for slot in vacated]
            if absent or not self._loader.load_at_once(stored, batch, slots):
                self._loader.start(stored, batch, slots)
                yield from tenant.waves(ready, self._loader)
                self._loader.finish()
                ready = {}
            arrived = dict(zip(batch, vacated, strict=True))
            directory.settle(tenant.place, arrived)
            ready |= arrived
            self._traffic.misses += count
            self._traffic.bytes_read += count * stored.expert_bytes
        yield from tenant.waves(ready, self._loader)


class ExpertStore:
    """What the streamed layers of one model share."""

    def __init__(self, layers: Sequence[StoredLayer], top_k: int, budget: int) -> None:
        self.layers, self.top_k, self.budget = list(layers), top_k, budget
        self._plans = plan_pools(layers, top_k, budget)
        self.arena_bytes = sum(plan.nbytes for plan in self._plans)
        self.traffic = Traffic()
        self.heap = Trimmer(budget // _BUDGET_PER_SLACK_BYTE, len(layers) // _LOOKS_PER_TOKEN)
        # Held for the whole of a layer's call.
        self.lock = threading.Lock()
        self.device = torch.device("cpu")
        self._arena: Arena | None = None

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self._arena = None
            self.device = device

    def arena_on(self, device: torch.device) -> Arena:
        """Made at first use, so a model that is loaded and then moved never has two."""
        self.move_to(device)
        if self._arena is None:
            self._arena = Arena(self.layers, self._plans, self.top_k, device, self.traffic)
        return self._arena

    def __deepcopy__(self, memo: Any) -> "ExpertStore":
        twin = ExpertStore(self.layers, self.top_k, self.budget)
        twin.move_to(self.device)
        return twin
