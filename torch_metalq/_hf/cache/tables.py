"""The rotation and the centroids, which all layers on a device share."""

import torch
from torch import Tensor

from ..._formats.kv_tables import LEVELS, gaussian_centroids, hadamard_rotation


def _checked(centroids: Tensor, sizes: set[int]) -> Tensor:
    if not isinstance(centroids, Tensor) or not centroids.is_floating_point():
        kind = getattr(centroids, "dtype", type(centroids).__name__)
        raise TypeError(f"centroids must be a float tensor, got {kind}")
    for size in sizes:
        if centroids.shape not in ((LEVELS,), (LEVELS, size)):
            raise ValueError(
                f"centroids must have shape [{LEVELS}] or [{LEVELS}, {size}], "
                f"got {list(centroids.shape)}"
            )
    centroids = centroids.detach().cpu().float().clone(memory_format=torch.contiguous_format)
    if not centroids.isfinite().all() or (centroids.amin(0) == centroids.amax(0)).any():
        raise ValueError("centroids must be finite, and not all equal")
    return centroids


class Tables:
    def __init__(self, sizes: set[int], centroids: Tensor | None, seed: int) -> None:
        with torch.inference_mode(False):
            levels = gaussian_centroids() if centroids is None else _checked(centroids, sizes)
            self._made = {(size, "cpu"): (hadamard_rotation(size, seed), levels) for size in sizes}

    def on(self, device: torch.device, size: int) -> tuple[Tensor, Tensor]:
        key = size, str(device)
        if (size, "cpu") not in self._made:
            raise ValueError(f"this QuantKVCache was not made for a model with heads of {size}")
        if key not in self._made:
            rotation, centroids = self._made[size, "cpu"]
            self._made[key] = rotation.to(device), centroids.to(device)
        return self._made[key]
