"""Brings each step's tokens to the host, without waiting for work that was queued after them."""

from typing import Self

import torch
from torch import Tensor

from ..._device import device_for

CANNOT_SAMPLE = "cannot sample a token: the logits hold NaN or infinity, or rule out every token"


class Handover:
    def __init__(self, chosen: Tensor) -> None:
        """`chosen` holds the tokens, and then whether each sequence has ended."""
        device = chosen.device
        self._chosen, self._device = chosen, device
        self._on_host = torch.empty_like(chosen, device="cpu", pin_memory=device.type == "cuda")
        self._arrival = torch.Event(device) if device.type in ("cuda", "mps") else None
        self._hardware = device_for(device)
        self._sent: int | None = None

    @property
    def is_asynchronous(self) -> bool:
        return self._arrival is not None

    def _mark(self) -> None:
        if self._arrival is not None:
            self._arrival.record(torch.accelerator.current_stream(self._device))

    def send(self) -> None:
        self._sent = self._hardware.watch_work()
        self._on_host.copy_(self._chosen, non_blocking=self.is_asynchronous)
        self._mark()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A step that ran ahead still uses its arena, which may next serve another stream. And
        # before torch 2.13, a pending copy from MPS does not keep its target alive.
        if self._arrival is not None:
            self._mark()
            self._hardware.confirm_work()
            self._arrival.synchronize()

    def read(self) -> list[list[int]]:
        """The two rows that were sent. A token that could not be sampled is negative."""
        if self._arrival is not None:
            # First, since an aborted command buffer might never signal the event.
            self._hardware.confirm_work(self._sent)
            self._arrival.synchronize()
        return self._on_host.tolist()

    def receive(self) -> tuple[list[int], bool]:
        """The tokens, and whether every sequence has ended."""
        tokens, ended = self.read()
        if min(tokens) < 0:
            raise RuntimeError(CANNOT_SAMPLE)
        return tokens, all(ended)
