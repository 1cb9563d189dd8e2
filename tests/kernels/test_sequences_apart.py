"""A call for several sequences `apart` gives each the bits that it gets alone, at real widths.

tests/internals/test_batching.py checks whole models, whose matrices are too narrow to share K.
"""

from dataclasses import replace

import pytest
import torch

from tests.support.references import random_weight
from tests.support.simulated import replayed
from tests.support.targets import SHADER_TARGETS, parametrize
from torch_metalq._ops.dense import ResidualLinear
from torch_metalq._ops.float_linear import FloatLinear
from torch_metalq._ops.joint import GatedLinear, QkvLinear
from torch_metalq._plan.profiles import APPLE, NVIDIA

SEQUENCES, ROWS, WIDTH = 5, 20, 2304
# NVIDIA's ways to cut a mat-vec, on Apple's primitives.
IN_TURN = replace(APPLE, in_turn=NVIDIA.in_turn, share_values=1024, few_rows=0, registers=None)


def make(kind, dtype):
    """A function from x and a residual to a call."""
    weight, norm = random_weight(ROWS, WIDTH, "q4_k"), torch.randn(WIDTH).to(dtype)
    one, floats = (weight, "q4_k"), torch.randn(600, WIDTH).to(dtype)
    return {
        "residual": lambda x, residual: ResidualLinear(x, *one, residual),
        "qkv": lambda x, _: QkvLinear(x, *one * 3, norm_weight=norm),
        "gated": lambda x, _: GatedLinear(x, *one * 2, norm_weight=norm),
        "float": lambda x, _: FloatLinear(x, floats, dtype),
    }[kind]


@parametrize("target", SHADER_TARGETS)
@pytest.mark.parametrize(
    ("kind", "in_turn"), [("residual", True), ("qkv", False), ("gated", True), ("float", False)]
)
def test_each_sequence_gets_its_own_bits(target, kind, in_turn):
    # Float32 shows any other order of a sum, but NVIDIA's own arithmetic is for 16 bits.
    dtype = torch.bfloat16 if target.device == "cuda" else torch.float32
    backend, call = target.make_backend(), make(kind, dtype)
    if in_turn and target.name == "simulator":
        backend = replace(backend, profile=IN_TURN)
    x, residual = (torch.randn(SEQUENCES, size).to(dtype) for size in (WIDTH, ROWS))
    rows = zip(x.split(1), residual.split(1), strict=True)
    alone = torch.cat([replayed(backend, call(*row), target.device) for row in rows])
    assert alone.isfinite().all()
    assert torch.equal(replayed(backend, call(x, residual), target.device, SEQUENCES), alone)
