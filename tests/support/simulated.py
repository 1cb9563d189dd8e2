"""Recorded steps as the Mac's launches, on the CPU's memory."""

import torch

from torch_metalq._step import step


class Simulated:
    torch = torch.device("cpu")

    def __init__(self, backend):
        self.instruction, self.program = backend.instruction, backend.program

    def prepare(self, calls):
        """The simulator compiles each kernel as it meets it."""


def simulate_steps(monkeypatch, target):
    monkeypatch.setattr(step, "device_for", lambda _: Simulated(target.make_backend()))
