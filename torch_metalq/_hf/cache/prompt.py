"""Float attention for the first prompt, whose keys are all at hand. No square mask is built."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends import Scoring

_MOST_SCORES = 1 << 24
_LEAST_ROWS = 16
# MPS compiles and keeps a graph for each shape, so chunks come in few.
_KEY_STEP = 1024


def _spelled_out(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    scores = queries.float() @ keys.float().mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand_as(scores[..., :1])], -1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def attend_to_prompt(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    keep: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    """`[batch, heads, tokens, D]` gives `[batch, tokens, heads, D]`."""
    batch, heads, tokens, _ = queries.shape
    # With shared heads, SDPA may choose a kernel that holds every score.
    keys, values = (x.repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    window, is_ordinary = scoring.window or tokens, sinks is None and not scoring.softcap
    # On MPS it may do so in any case.
    if is_ordinary and keep is None and window >= tokens and queries.device.type != "mps":
        out = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scoring.scale
        )
        return out.transpose(1, 2).contiguous()

    parts = []
    positions = torch.arange(tokens, device=queries.device)
    step = max(_LEAST_ROWS, _MOST_SCORES // (batch * heads * tokens))
    step = 1 << (step.bit_length() - 1)
    for first in range(0, tokens, step):
        rows, oldest = slice(first, first + step), max(0, first + 1 - window)
        seen = slice(oldest, oldest + math.ceil((first + step - oldest) / _KEY_STEP) * _KEY_STEP)
        age = positions[rows, None] - positions[seen]
        visible = (age >= 0) & (age < window)
        if keep is not None:
            # Padding sees itself, because a row with nothing to see is NaN.
            visible = visible & keep[:, None, None, seen] | (age == 0)
        operands = queries[:, :, rows], keys[:, :, seen], values[:, :, seen], visible
        if is_ordinary:
            out = F.scaled_dot_product_attention(*operands, scale=scoring.scale)
        else:
            out = _spelled_out(*operands, sinks, scoring)
        parts.append(out.transpose(1, 2))
    return torch.cat(parts, 1).contiguous()
