"""Refuses logits from which no token can be chosen. Greedy search would take one in silence."""

import math

import torch
from torch import Tensor


def total_probability(logits: Tensor) -> Tensor:
    """NaN if a row has a NaN, +inf or no finite logit. It stays on the device."""
    return logits.softmax(-1, dtype=torch.float32).sum()


def unfit_logits(dtype: torch.dtype, whose: str = "the model") -> str:
    """What to tell the user. `dtype` is that of the activations."""
    fault = f"the logits hold NaN or infinity, so {whose} has damaged weights or settings"
    overflow = ", or overflows float16; try bfloat16 or float32"
    return fault + overflow if dtype == torch.float16 else fault


def require_finite(total: Tensor, dtype: torch.dtype) -> None:
    """`total` is from `total_probability`."""
    if math.isnan(total.item()):
        raise RuntimeError(unfit_logits(dtype))
