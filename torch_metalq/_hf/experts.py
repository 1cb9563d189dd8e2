"""transformers' own experts module, as a yardstick."""

from typing import Any

import torch
from transformers import Qwen3MoeConfig

from . import compat


def float_experts_module(gate_up: torch.Tensor, down: torch.Tensor) -> torch.nn.Module:
    """SiLU-gated experts over these very tensors, in the `grouped_mm` implementation."""
    count, hidden, inner = down.shape
    sizes: dict[str, Any] = {
        "num_experts": count,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
    }
    with torch.device("meta"):
        module = compat.grouped_mm_experts(Qwen3MoeConfig(**sizes))
    module.gate_up_proj = torch.nn.Parameter(gate_up, requires_grad=False)
    module.down_proj = torch.nn.Parameter(down, requires_grad=False)
    return module
