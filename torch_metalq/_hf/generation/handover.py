"""Brings each step's tokens to the host, without waiting for work that was queued after them."""

from typing import Self

import torch
from torch import Tensor


class Handover:
    def __init__(self, batch: int, device: torch.device) -> None:
        pinned = device.type == "cuda"
        self._tokens = torch.empty(batch, dtype=torch.long, device="cpu", pin_memory=pinned)
        self._finished = torch.empty(batch, dtype=torch.bool, device="cpu", pin_memory=pinned)
        self._device = device
        self._arrival = torch.Event(device) if device.type in ("cuda", "mps") else None

    @property
    def is_asynchronous(self) -> bool:
        return self._arrival is not None

    def send(self, tokens: Tensor, finished: Tensor) -> None:
        self._tokens.copy_(tokens, non_blocking=self.is_asynchronous)
        self._finished.copy_(finished, non_blocking=self.is_asynchronous)
        if self._arrival is not None:
            self._arrival.record(torch.accelerator.current_stream(self._device))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # Before torch 2.13, a pending copy from MPS does not keep its target alive.
        if error is not None and self._device.type == "mps":
            torch.mps.synchronize()

    def receive(self) -> tuple[Tensor, bool]:
        """The tokens, and whether every sequence has ended."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tokens.clone(), all(self._finished.tolist())
