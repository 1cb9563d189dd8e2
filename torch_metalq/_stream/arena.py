"""The slots on one device, and the waves in which a layer's experts pass through them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._nn.waves import Wave
from .eviction import Directory, Indices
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
        self.directory = Directory([layers[index].experts for index in plan.layers], plan.slots)
        self.per_buffer = -(-plan.slots // plan.buffer_count)
        self.buffers = [
            page_aligned(min(self.per_buffer, plan.slots - first), plan.slot_bytes, device)
            for first in range(0, plan.slots, self.per_buffer)
        ]
        self.slots = [slot for buffer in self.buffers for slot in buffer.unbind()]


class _Tenant:
    """A layer, as it sees its pool."""

    def __init__(self, stored: StoredLayer, pool: _Pool, first_key: int) -> None:
        self.stored, self.pool, self.first_key = stored, pool, first_key
        self._weights = [
            {name: self._matrix(buffer, name) for name in stored.matrices}
            for buffer in pool.buffers
        ]

    def _matrix(self, buffer: Tensor, name: str) -> Tensor:
        matrix, start = self.stored.matrices[name], self.stored.starts[name]
        shape, strides = (len(buffer), *matrix.shape[1:]), (buffer.stride(0), matrix.shape[2], 1)
        return buffer.as_strided(shape, strides, buffer.storage_offset() + start)

    def waves(self, experts: Indices, slots: Indices) -> list[Wave]:
        """All at once, because sending a table to a GPU waits for the wave before it."""
        tables: dict[int, list[int]] = {}
        for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True):
            buffer, place = divmod(slot, self.pool.per_buffer)
            if buffer not in tables:
                tables[buffer] = [-1] * self.stored.experts
            tables[buffer][expert] = place
        device = self.pool.buffers[0].device
        return [
            Wave(torch.from_numpy(np.array(table, np.int32)).to(device), self._weights[buffer])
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
            for index, first_key in zip(plan.layers, pool.directory.first_keys, strict=True):
                self._tenants[index] = _Tenant(layers[index], pool, first_key)
        largest, total = max(p.slot_bytes for p in plans), sum(p.nbytes for p in plans)
        self._loader = Loader() if device.type == "cpu" else StagedLoader(device, largest, total)

    def _chosen(self, tenant: _Tenant, ids: Tensor) -> Indices:
        named, experts = ids.cpu().numpy().ravel(), tenant.stored.experts
        counts = np.bincount(named[(named >= 0) & (named < experts)], minlength=experts)
        tenant.pool.directory.note_use(tenant.first_key, counts / max(1, len(ids)))
        return counts.nonzero()[0]

    def waves(self, layer: int, ids: Tensor) -> Iterator[Wave]:
        """Those that are here go first. Each batch of the others is read during the one before."""
        self._loader.abandon()
        tenant = self._tenants[layer]
        pool, directory = tenant.pool, tenant.pool.directory
        chosen = self._chosen(tenant, ids)
        slots, is_here = directory.find(chosen + tenant.first_key)
        ready, busy, absent = chosen[is_here], slots[is_here], chosen[~is_here]
        self._traffic.hits += len(ready)

        room, most = len(pool.slots), self._loader.batch
        if len(chosen) > room:
            most = min(most, -(-room // 2))
        while len(absent):
            count = min(len(absent), most, room - len(busy))
            batch, absent = absent[:count], absent[count:]
            vacated = directory.vacate(count, busy)
            self._loader.start(tenant.stored, batch.tolist(), [pool.slots[s] for s in vacated])
            yield from tenant.waves(ready, busy)
            self._loader.finish()
            directory.settle(batch + tenant.first_key, vacated)
            self._traffic.misses += count
            self._traffic.bytes_read += count * tenant.stored.expert_bytes
            ready, busy = batch, vacated
        yield from tenant.waves(ready, busy)
