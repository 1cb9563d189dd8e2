"""Recorded steps as the Mac's launches, on the CPU's memory."""

import torch

from torch_metalq._device.program import Call
from torch_metalq._step import step


class Simulated:
    torch = torch.device("cpu")

    def __init__(self, backend):
        self.instruction, self.program = backend.instruction, backend.program

    def prepare(self, calls):
        """The simulator compiles each kernel as it meets it."""


def simulate_steps(monkeypatch, target):
    monkeypatch.setattr(step, "device_for", lambda _: Simulated(target.make_backend()))


def replayed(backend, ours, device, apart=1):
    """One of our operators as a step would run it, on copies of its tensors."""
    ours = ours.map(lambda tensor: tensor.to(device, copy=True))
    made = ours.check()
    y = torch.empty(made.shape, dtype=made.dtype, device=device)
    call = Call(getattr(torch.ops.metalq, ours.name).default, ours.arguments, (y,), apart)
    instruction = backend.instruction(call)
    assert instruction.is_ours
    backend.program([instruction])()
    return y.cpu()
