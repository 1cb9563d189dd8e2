"""The slots on one device, and the waves in which a layer's experts pass through them."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from .._nn.waves import Wave
from .eviction import Directory, Placing
from .loaders import Loader, StagedLoader, page_aligned
from .pools import PoolPlan
from .stored import StoredLayer


@dataclass
class Traffic:
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


class _Pool:
    def __init__(
        self, plan: PoolPlan, layers: Sequence[StoredLayer], device: torch.device, loader: Loader
    ) -> None:
        self.device = device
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
        self._is_on_host = pool.device.type == "cpu"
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

    def waves(self, placing: Placing) -> list[Wave]:
        """All at once, because sending a table to a GPU waits for the wave before it."""
        waves: dict[int, Wave] = {}
        tables, per_buffer = self._tables, self.pool.per_buffer
        for expert, slot in placing.items():
            if (buffer := slot // per_buffer) not in waves:
                tables[buffer][:] = self._no_slots
                waves[buffer] = self._host_waves[buffer]
            tables[buffer][expert] = slot % per_buffer
        if self._is_on_host:
            return list(waves.values())
        return [Wave(slots.to(self.pool.device), weights) for slots, weights in waves.values()]


def _count_choices(tokens: Sequence[Sequence[int]], experts: int) -> dict[int, int]:
    if len(tokens) > 1:
        named = Counter(chain.from_iterable(tokens))
        return {expert: count for expert, count in named.items() if 0 <= expert < experts}
    # A Counter is slow to set up.
    return {expert: 1 for token in tokens for expert in token if 0 <= expert < experts}


class Arena:
    """For one thread at a time."""

    def __init__(
        self,
        layers: Sequence[StoredLayer],
        plans: Sequence[PoolPlan],
        device: torch.device,
        traffic: Traffic,
    ) -> None:
        self._traffic = traffic
        largest, total = max(p.slot_bytes for p in plans), sum(p.nbytes for p in plans)
        self._loader = Loader() if device.type == "cpu" else StagedLoader(device, largest, total)
        self._tenants: dict[int, _Tenant] = {}
        for plan in plans:
            pool = _Pool(plan, layers, device, self._loader)
            for place, index in enumerate(plan.layers):
                self._tenants[index] = _Tenant(layers[index], pool, place)

    def waves(self, layer: int, ids: Tensor) -> Iterator[Wave]:
        """Those that are here go first. Each batch of the others is read during the one before.

        A last batch that can be had at once joins the wave before it.
        """
        self._loader.abandon()
        tenant = self._tenants[layer]
        stored, pool, directory = tenant.stored, tenant.pool, tenant.pool.directory
        chosen = _count_choices(tokens := ids.tolist(), stored.experts)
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
                yield from tenant.waves(ready)
                self._loader.finish()
                ready = {}
            arrived = dict(zip(batch, vacated, strict=True))
            directory.settle(tenant.place, arrived)
            ready |= arrived
            self._traffic.misses += count
            self._traffic.bytes_read += count * stored.expert_bytes
        yield from tenant.waves(ready)
