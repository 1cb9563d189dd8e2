"""What vectors are encoded with: the rotation, the centroids, and each row's mean and gain."""

import torch
from torch import Tensor

from ..._formats.kv_tables import LEVELS, gaussian_centroids, hadamard_rotation

# A lone token gives no mean and no gain, because a text's first is unlike any other.
_LEAST_TOKENS = 2
# Each channel's power is raised by this share of the average channel's. Rotary embeddings move
# power between channels as the text goes on, and a short prompt says little about either.
_FLOOR, _FLOOR_TOKENS = 0.1, 16


def _checked_centroids(centroids: Tensor, sizes: set[int]) -> Tensor:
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
    """The rotation and the centroids, which all layers on a device share."""

    def __init__(self, sizes: set[int], centroids: Tensor | None, seed: int) -> None:
        with torch.inference_mode(False):
            levels = (
                gaussian_centroids() if centroids is None else _checked_centroids(centroids, sizes)
            )
            self._made = {(size, "cpu"): (hadamard_rotation(size, seed), levels) for size in sizes}

    def on(self, device: torch.device, size: int) -> tuple[Tensor, Tensor]:
        key = size, str(device)
        if (size, "cpu") not in self._made:
            raise ValueError(f"this QuantKVCache was not made for a model with heads of {size}")
        if key not in self._made:
            rotation, centroids = self._made[size, "cpu"]
            self._made[key] = rotation.to(device), centroids.to(device)
        return self._made[key]


def _floored(power: Tensor, count: Tensor) -> Tensor:
    relative = power / power.mean(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return relative + (_FLOOR + _FLOOR_TOKENS / count)


def key_statistics(queries: Tensor, keys: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    """The fixed mean and gain with which a layer's keys are stored, as `(key - mean) * gain`.

    Both are `[batch, heads, D]`, from each row's unpadded tokens. The rotation spreads a key's
    error evenly over its channels. The gain moves it to those in which queries are small, at the
    least cost in the key's norm.
    """
    batch, heads, tokens, _ = keys.shape
    if keep is None:
        keep = torch.ones(batch, tokens, dtype=torch.bool, device=keys.device)
    kept = keep[:, None, :, None]
    count = kept.sum(2).clamp_min(1)

    def average(x: Tensor) -> Tensor:
        return x.where(kept, 0).sum(2) / count

    mean = average(keys.float())
    key_power = average((keys - mean[:, :, None]).square())
    query_power = average(queries.float().square()).unflatten(1, (heads, -1)).mean(2)
    gain = (_floored(query_power, count) / _floored(key_power, count)) ** 0.25
    is_enough = count >= _LEAST_TOKENS
    return mean.where(is_enough, 0), gain.where(is_enough, 1)
