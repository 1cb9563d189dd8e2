"""Decides which contenders fit in memory together."""

import gc
import os
from collections.abc import Sequence
from typing import TypeVar

import torch

# The rest is for caches, activations, the compiler and the system.
_SHARE_FOR_WEIGHTS = 0.7

_Item = TypeVar("_Item")


def room_for_weights(device: torch.device) -> int:
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[0]
    elif device.type == "mps":
        total = torch.mps.recommended_max_memory()
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(_SHARE_FOR_WEIGHTS * total)


def into_heats(sized: Sequence[tuple[_Item, float]], room: int) -> list[list[_Item]]:
    """In order, as many to a heat as fit."""
    heats: list[list[_Item]] = []
    used = 0.0
    for item, size in sized:
        if not heats or used + size > room:
            heats.append([])
            used = 0
        heats[-1].append(item)
        used += size
    return heats


def release(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
