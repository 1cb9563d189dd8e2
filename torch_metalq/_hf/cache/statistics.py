"""The fixed mean and gain of a layer's keys, which are stored as `(key - mean) * gain`."""

import torch
from torch import Tensor

# A lone token gives no mean and no gain, because a text's first is unlike any other.
_LEAST_TOKENS = 2
# Each channel's power is raised by this share of the average channel's. Rotary embeddings move
# power between channels as the text goes on, and a short prompt says little about either.
_FLOOR, _FLOOR_TOKENS = 0.1, 16


def _floored(power: Tensor, count: Tensor) -> Tensor:
    relative = power / power.mean(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return relative + (_FLOOR + _FLOOR_TOKENS / count)


def key_statistics(queries: Tensor, keys: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both `[batch, heads, D]`, from each row's unpadded tokens.

    The rotation spreads a key's error evenly over its channels. The gain moves it to those in
    which queries are small, at the least cost in the key's norm.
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
