"""Importance: the mean squared activation that each column of a weight meets."""

import torch
from torch import Tensor

from .table import Format


def wants_importance(format: Format) -> bool:
    """Whether `format` is too coarse to give a useful model without importance."""
    return format.name.startswith("iq2_")


def check_importance(importance: Tensor, weight: Tensor, name: str = "the weight") -> None:
    """Raise unless `importance` describes the columns of `weight`."""
    subject = f"the importance of {name}"
    if not isinstance(importance, Tensor) or not importance.is_floating_point():
        kind = importance.dtype if isinstance(importance, Tensor) else type(importance).__name__
        raise TypeError(f"{subject} must be a float tensor, got {kind}")
    shared, each = [weight.shape[-1]], [*weight.shape[:-2], weight.shape[-1]]
    if list(importance.shape) not in (shared, each):
        shapes = f"{shared}" if shared == each else f"{shared} or {each}"
        raise ValueError(f"{subject} must have shape {shapes}, got {list(importance.shape)}")
    if importance.is_meta:
        if not weight.is_meta:
            raise ValueError(f"{subject} is a meta tensor, which holds no values")
        return
    values = importance.detach().cpu().double()
    if not values.isfinite().all():
        raise ValueError(f"{subject} holds NaN or infinite values")
    if (values < 0).any():
        raise ValueError(f"{subject} holds negative values, but it is a mean of squares")


def relative_importance(importance: Tensor) -> Tensor:
    """Contiguous float32 on the host, with each row's peak at 1. Only ratios matter."""
    values = importance.detach().cpu().double()
    peaks = values.amax(dim=-1, keepdim=True)
    return torch.where(peaks > 0, values / peaks, 1.0).float().contiguous()
