"""Checks that time and scratch memory grow no faster than the work.

python -m torch_metalq._measure.scaling [--device cpu] [--format q4_k]
"""

import argparse
import sys
from functools import partial
from typing import NamedTuple

import torch

from .._base.text import format_bytes, format_table
from .._device import device_for, present_device
from .._device.device import Run
from .._formats import FORMATS
from .._formats.samples import random_packed
from .._ops.experts import MOST_EXPERTS
from .._quantize.survey import parameter_bytes
from .kernels import MoeShape
from .memory import can_reset_peak, resident_growth
from .tables import verdict
from .timing import measuring, seconds_per_call

_TOKENS, _FACTOR = 512, 10
# 128 is usual, but a layer cannot have ten times that.
_EXPERTS = min(128, MOST_EXPERTS // _FACTOR)
# For noise in timings, and for caches that hold the small case alone.
_TOLERANCE = 1.25
# Allocators deal in blocks of about this size, so less says nothing about growth.
_LEAST_SCRATCH = 2**21


class _Cost(NamedTuple):
    multiplications: int
    weight_bytes: int
    seconds: float
    # The most bytes that a call takes, its result included.
    scratch: int


class _Layers:
    """A CPU gets narrower ones, so that the run takes about a minute."""

    def __init__(self, device: torch.device, format: str) -> None:
        self.device, self.format, is_gpu = device, format, device_for(device).is_gpu
        self.dtype = torch.float16 if is_gpu else torch.float32
        self.dense_shape = (14336, 4096) if is_gpu else (2048, 2048)
        self.moe_shape = MoeShape() if is_gpu else MoeShape(hidden=1024, intermediate=256)
        # The CPU kernels' scratch is not in tensors, so only the system can count it.
        by_system = not is_gpu and can_reset_peak()
        self.sees_all_memory = is_gpu or by_system
        self._growth = resident_growth if by_system else device_for(device).peak_growth

    def _cost(self, call: Run, multiplications: int, weight_bytes: int) -> _Cost:
        seconds = seconds_per_call([call], self.device)
        return _Cost(multiplications, weight_bytes, seconds, self._growth(call))

    def dense(self, tokens: int) -> _Cost:
        rows, width = self.dense_shape
        packed = random_packed(FORMATS[self.format], (rows, width), self.device)
        x = torch.randn(tokens, width, device=self.device, dtype=self.dtype)
        call = partial(torch.ops.metalq.linear, x, packed, self.format)
        return self._cost(call, tokens * rows * width, packed.nbytes)

    def moe(self, tokens: int, experts: int) -> _Cost:
        shape = self.moe_shape._replace(experts=experts)
        layer = shape.random_layer(self.format, self.device)
        x, ids, weights = shape.random_routing(tokens, self.device, self.dtype)
        multiplications = ids.numel() * 3 * shape.hidden * shape.intermediate
        read = len(ids.cpu().unique()) * (parameter_bytes(layer) // experts)
        return self._cost(partial(layer, x, ids, weights), multiplications, read)


def _compare(small: _Cost, large: _Cost) -> list[str]:
    """The work is the multiplications or the weights read, whichever grows more."""
    work = max(
        large.multiplications / small.multiplications, large.weight_bytes / small.weight_bytes
    )
    time = large.seconds / small.seconds
    scratch = max(large.scratch, _LEAST_SCRATCH) / max(small.scratch, _LEAST_SCRATCH)
    return [
        f"{work:.1f}x",
        *(f"{small.seconds * 1e3:.3f} -> {large.seconds * 1e3:.3f}", f"{time:.1f}x"),
        *(f"{format_bytes(small.scratch)} -> {format_bytes(large.scratch)}", f"{scratch:.1f}x"),
        verdict(max(time, scratch) <= _TOLERANCE * work),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the best one on this machine")
    parser.add_argument("--format", default="q4_k", choices=FORMATS)
    arguments = parser.parse_args()
    device = present_device(arguments.device)
    layers = _Layers(device, arguments.format)
    tokens, experts = (f"{count} -> {_FACTOR * count}" for count in (_TOKENS, _EXPERTS))
    sweeps = {
        f"dense, {tokens} tokens": (partial(layers.dense), _TOKENS),
        f"MoE, {tokens} tokens": (partial(layers.moe, experts=_EXPERTS), _TOKENS),
        f"MoE, {experts} experts, {_TOKENS} tokens": (partial(layers.moe, _TOKENS), _EXPERTS),
        f"MoE, {experts} experts, 1 token": (partial(layers.moe, 1), _EXPERTS),
    }
    (rows, width), moe = layers.dense_shape, layers.moe_shape
    print(
        f"{device_for(device).name}; {arguments.format}; dense {rows}x{width}; "
        f"experts {moe.hidden}x{moe.intermediate}, top {moe.top_k}\n"
        f"Time and scratch may grow {_TOLERANCE}x as much as the work. Scratch counts as "
        f"{format_bytes(_LEAST_SCRATCH)} at least"
        f"{'' if layers.sees_all_memory else ', and here only that in tensors is seen'}.\n",
        flush=True,
    )
    torch.manual_seed(0)
    with measuring(device):
        lines = [
            [name, *_compare(cost(n), cost(_FACTOR * n))] for name, (cost, n) in sweeps.items()
        ]
    print(format_table([["", "work", "ms", "time", "bytes", "scratch", ""], *lines], "<>>>>><"))
    return any(line[-1] != verdict(True) for line in lines)


if __name__ == "__main__":
    sys.exit(main())
