"""The activations of a gated MLP that shaders/gate.h fuses."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
TYPICAL_ACTIVATION = "silu"
# Their names in the shader.
GATES = {"silu": "SiluGate", "gelu": "GeluGate", "gelu_tanh": "GeluTanhGate"}


def check_activation(activation: str) -> None:
    if activation not in GATES:
        raise ValueError(
            f"unknown activation {activation!r}; the fused ones are {', '.join(GATES)}"
        )


def apply_gate(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def gate_backward(grad: Tensor, gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return torch.cat([grad_gate, grad * ACTIVATIONS[activation](gate)], dim=-1)
