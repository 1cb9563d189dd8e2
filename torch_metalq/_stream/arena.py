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
    def __init__(self, plan: PoolPlan, layers: Sequence[StoredLayer], device: torch.device) -> None:
        self.device = device
        self.directory = Directory([layers[index].experts for index in plan.layers], plan.slots)
        self.per_buffer = -(-plan.slots // plan.buffer_count)
        self.buffers = [
            page_aligned(min(self.per_buffer, plan.slots - first), plan.slot_bytes, device)
            for first in range(0, plan.slots, self.per_buffer)
        ]
        self.slots = [slot for buffer in self.buffers for slot in buffer.unbind()]


class _Tenant:
    """A layer, as it sees its pool."""

    def __init__(self, stored: StoredLayer, pool: _Pool, place: int) -> None:
        self.stored, self.pool, self.place = stored, pool, place
        self._weights = [
            {name: self._matrix(buffer, name) for name in stored.matrices}
            for buffer in pool.buffers
        ]

    def _matrix(self, buffer: Tensor, name: str) -> Tensor:
        matrix, start = self.stored.matrices[name], self.stored.starts[name]
        shape, strides = (len(buffer), *matrix.shape[1:]), (buffer.stride(0), matrix.shape[2], 1)
        return buffer.as_strided(shape, strides, buffer.storage_offset() + start)

    def waves(self, placing: Placing) -> list[Wave]:
        """All at once, because sending a table to a GPU waits for the wave before it."""
        tables: dict[int, array[int]] = {}
        for expert, slot in placing.items():
            buffer, place = divmod(slot, self.pool.per_buffer)
            if buffer not in tables:
                tables[buffer] = array("i", [-1]) * self.stored.experts
            tables[buffer][expert] = place
        device = self.pool.device
        return [
            Wave(torch.frombuffer(table, dtype=torch.int32).to(device), self._weights[buffer])
            for buffer, table in tables.items()
        ]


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
        self._tenants: dict[int, _Tenant] = {}
        for plan in plans:
            pool = _Pool(plan, layers, device)
            for place, index in enumerate(plan.layers):
                self._tenants[index] = _Tenant(layers[index], pool, place)
        largest, total = max(p.slot_bytes for p in plans), sum(p.nbytes for p in plans)
        self._loader = Loader() if device.type == "cpu" else StagedLoader(device, largest, total)

    def waves(self, layer: int, ids: Tensor) -> Iterator[Wave]:
        """Those that are here go first. Each batch of the others is read during the one before."""
        self._loader.abandon()
        tenant = self._tenants[layer]
        stored, pool, directory = tenant.stored, tenant.pool, tenant.pool.directory
        named = Counter(chain.from_iterable(tokens := ids.tolist()))
        chosen = {expert: count for expert, count in named.items() if 0 <= expert < stored.experts}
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
            self._loader.start(stored, batch, [pool.slots[slot] for slot in vacated])
            yield from tenant.waves(ready)
            self._loader.finish()
            ready = dict(zip(batch, vacated, strict=True))
            directory.settle(tenant.place, ready)
            self._traffic.misses += count
            self._traffic.bytes_read += count * stored.expert_bytes
        yield from tenant.waves(ready)
