"""Checks that time and scratch memory grow no faster than the work.

python benchmarks/scaling.py [--device cpu] [--format q4_k]
"""

import argparse
import ctypes
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import torch_metalq as mq
from torch_metalq._backends import device_name, present_device
from torch_metalq._base.text import format_bytes, format_table
from torch_metalq._bench.model.census import peak_growth
from torch_metalq._bench.timing import seconds_per_call
from torch_metalq._formats import find_format
from torch_metalq._formats.samples import random_packed
from torch_metalq._ops.checks import MOST_EXPERTS

TOKENS, TOP_K, FACTOR = 512, 8, 10
# 128 is usual, but a layer cannot have ten times that.
EXPERTS = min(128, MOST_EXPERTS // FACTOR)
# For noise in timings, and for caches that hold the small case alone.
TOLERANCE = 1.25
# Allocators deal in blocks of about this size, so less says nothing about growth.
LEAST_SCRATCH = 2**21


class Case(NamedTuple):
    call: Callable[[], torch.Tensor]
    multiplications: int
    weight_bytes: int


class Layers:
    """A CPU gets narrower ones, so that the run takes about a minute."""

    def __init__(self, device: torch.device, format: str) -> None:
        self.device, self.format, is_cpu = device, find_format(format), device.type == "cpu"
        self.dtype = torch.float32 if is_cpu else torch.float16
        self.dense_shape = (2048, 2048) if is_cpu else (14336, 4096)
        self.hidden, self.inner = (1024, 256) if is_cpu else (2048, 768)

    def _tokens(self, count: int, width: int) -> torch.Tensor:
        return torch.randn(count, width, device=self.device, dtype=self.dtype)

    def dense(self, tokens: int) -> Case:
        rows, width = self.dense_shape
        packed = random_packed(self.format, (rows, width), self.device)
        x = self._tokens(tokens, width)
        call = partial(torch.ops.metalq.linear, x, packed, self.format.name)
        return Case(call, tokens * rows * width, packed.nbytes)

    def moe(self, tokens: int, experts: int) -> Case:
        hidden, inner = self.hidden, self.inner
        layer = mq.QuantMoE(experts, hidden, inner, format=self.format.name, device=self.device)
        for name, shape in (("gate_up_proj", (2 * inner, hidden)), ("down_proj", (hidden, inner))):
            one = random_packed(self.format, shape, self.device)
            layer.load_state_dict({name: one.expand(experts, -1, -1)}, strict=False)
        weights, ids = torch.randn(tokens, experts).softmax(-1).topk(TOP_K)
        routing = ids.to(self.device), weights.to(self.device, self.dtype)
        expert_bytes = sum(parameter.nbytes for parameter in layer.parameters()) // experts
        call = partial(layer, self._tokens(tokens, hidden), *routing)
        return Case(call, ids.numel() * 3 * hidden * inner, len(ids.unique()) * expert_bytes)


def resident_growth(call: Callable[[], object]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before


def sees_all_memory(device: torch.device) -> bool:
    """The CPU kernels' scratch is not in tensors, so only the system can count it."""
    return device.type != "cpu" or platform.libc_ver()[0] == "glibc"


def measure(case: Case, device: torch.device) -> tuple[float, int]:
    """Seconds, and the most bytes that a call takes, its result included."""
    seconds = seconds_per_call([case.call], device)
    if device.type == "cpu" and sees_all_memory(device):
        return seconds, resident_growth(case.call)
    return seconds, peak_growth(case.call, device)


def compare(name: str, small: Case, large: Case, device: torch.device) -> list[str]:
    """The work is the multiplications or the weights read, whichever grows more."""
    work = max(
        large.multiplications / small.multiplications, large.weight_bytes / small.weight_bytes
    )
    (time, scratch), (more_time, more_scratch) = measure(small, device), measure(large, device)
    ratios = more_time / time, max(more_scratch, LEAST_SCRATCH) / max(scratch, LEAST_SCRATCH)
    return [
        *(name, f"{work:.1f}x"),
        *(f"{time * 1e3:.3f} -> {more_time * 1e3:.3f}", f"{ratios[0]:.1f}x"),
        *(f"{format_bytes(scratch)} -> {format_bytes(more_scratch)}", f"{ratios[1]:.1f}x"),
        "met" if max(ratios) <= TOLERANCE * work else "MISSED",
    ]


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="default: the best one on this machine")
    parser.add_argument("--format", default="q4_k", choices=mq.FORMATS)
    arguments = parser.parse_args()
    device = present_device(arguments.device)
    layers = Layers(device, arguments.format)
    tokens, experts = (f"{count} -> {FACTOR * count}" for count in (TOKENS, EXPERTS))
    sweeps = {
        f"dense, {tokens} tokens": (layers.dense, TOKENS),
        f"MoE, {tokens} tokens": (partial(layers.moe, experts=EXPERTS), TOKENS),
        f"MoE, {experts} experts, {TOKENS} tokens": (partial(layers.moe, TOKENS), EXPERTS),
        f"MoE, {experts} experts, 1 token": (partial(layers.moe, 1), EXPERTS),
    }
    print(
        f"{device_name(device)}; {arguments.format}; dense {layers.dense_shape[0]}x"
        f"{layers.dense_shape[1]}; experts {layers.hidden}x{layers.inner}, top {TOP_K}\n"
        f"Time and scratch may grow {TOLERANCE}x as much as the work. Scratch counts as "
        f"{format_bytes(LEAST_SCRATCH)} at least"
        f"{'' if sees_all_memory(device) else ', and here only that in tensors is seen'}.\n",
        flush=True,
    )
    torch.manual_seed(0)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        rows = [
            compare(name, make(size), make(FACTOR * size), device)
            for name, (make, size) in sweeps.items()
        ]
    print(format_table([["", "work", "ms", "time", "bytes", "scratch", ""], *rows], "<>>>>><"))
    return any(row[-1] != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
