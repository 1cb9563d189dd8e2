"""Arenas and waves made from resident experts, and layers that run on any target."""

import copy
import math
import re
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.targets import call_on, move
from torch_metalq._device import device_for, present_device
from torch_metalq._device.device import Selection
from torch_metalq._stream.arena import Wave

PAGE = 16384
# As the scale of any format this is NaN or huge, so reading the wrong slot shows.
NONSENSE = 0xFF


class _ServedBy(TorchDispatchMode):
    """Gets ahead of the native kernels."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def __torch_dispatch__(self, op, types, arguments=(), settings=None):
        name = op.name().removeprefix("metalq::")
        if op.namespace != "metalq" or not re.search("moe|grouped", name):
            return op(*arguments, **settings or {})
        call = call_on(arguments[0].device.type, name, *arguments)
        call.check()
        return self.backend.run(call)


@contextmanager
def experts_served_by(target, geometry=None):
    """Layers of experts on the target's device run on the target, by the real route if possible."""
    with ExitStack() as stack:
        if geometry or target.name not in ("cpu", "mps", "cuda"):
            backend, device = target.backend(geometry), device_for(present_device(target.device))
            stack.enter_context(patch.object(device, "_selection", Selection(backend, "a test")))
            stack.enter_context(_ServedBy(backend))
        yield


def packed_of(layer):
    return {name: layer._packed(name).cpu() for name in layer.formats}


def hollow(layer):
    """A copy whose packed parameters are on the meta device."""
    layer = copy.deepcopy(layer)
    for name in layer.formats:
        setattr(layer, name, layer._packed(name).to("meta"))
    return layer


def wave_of(packed, places, count, device="cpu"):
    """A buffer of `count` slots, in which `places` gives some experts one each."""
    starts, end = {}, 256
    for name, stack in packed.items():
        starts[name], end = end, end + math.ceil(stack[0].numel() / 256) * 256
    slot_bytes = math.ceil(end / PAGE) * PAGE
    buffer = torch.full((count * slot_bytes,), NONSENSE, dtype=torch.uint8)
    table = torch.full((len(stack),), -1, dtype=torch.int32)
    views = {}
    for name, stack in packed.items():
        _, rows, row_bytes = stack.shape
        view = buffer.as_strided((count, rows, row_bytes), (slot_bytes, row_bytes, 1), starts[name])
        for expert, slot in places.items():
            view[slot], table[expert] = stack[expert], slot
        views[name] = move(view, device)
    return Wave(table.to(device), views)


def in_turn(packed, size, device="cpu"):
    """Waves of up to `size` of the experts that the ids name, in slots counted from the end."""

    def generate(ids):
        experts = len(packed["down_proj"])
        named = [expert for expert in ids.cpu().unique().tolist() if 0 <= expert < experts]
        for first in range(0, len(named), size):
            places = {expert: size - i for i, expert in enumerate(named[first : first + size])}
            yield wave_of(packed, places, size + 1, device)

    return generate
