"""What a call's queries attend to in one layer, and in any later layer that shares its keys.

The queries are `[batch, heads, tokens, D]`, and those of the last positions. A result is
`[batch, tokens, heads, D]`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.attention import Scoring, kv_attention
from ..._ops.cache import PackedCache

# For the first prompt: the scores that are held at once, and the queries in a chunk.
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
    """In float, since the first prompt's keys are all at hand. No square mask is built."""
    (batch, heads, asking, _), tokens = queries.shape, keys.shape[2]
    skipped = tokens - asking
    # With shared heads, SDPA may choose a kernel that holds every score.
    keys, values = (x.repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    window, is_ordinary = scoring.window or tokens, sinks is None and not scoring.softcap
    is_causal = keep is None and window >= tokens and not skipped
    # On MPS it may do so in any case.
    if is_ordinary and is_causal and queries.device.type != "mps":
        out = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scoring.scale
        )
        return out.transpose(1, 2).contiguous()

    parts = []
    positions = torch.arange(tokens, device=queries.device)
    step = max(_LEAST_ROWS, _MOST_SCORES // (batch * heads * tokens))
    step = 1 << (step.bit_length() - 1)
    for first in range(skipped, tokens, step):
        rows, oldest = slice(first, first + step), max(0, first + 1 - window)
        seen = slice(oldest, oldest + math.ceil((first + step - oldest) / _KEY_STEP) * _KEY_STEP)
        age = positions[rows, None] - positions[seen]
        visible = (age >= 0) & (age < window)
        if keep is not None:
            # Padding sees itself, because a row with nothing to see is NaN.
            visible = visible & keep[:, None, None, seen] | (age == 0)
        own = queries[:, :, first - skipped : first - skipped + step]
        operands = own, keys[:, :, seen], values[:, :, seen], visible
        if is_ordinary:
            out = F.scaled_dot_product_attention(*operands, scale=scoring.scale)
        else:
            out = _spelled_out(*operands, sinks, scoring)
        parts.append(out.transpose(1, 2))
    return torch.cat(parts, 1).contiguous()


@dataclass
class FloatPrompt:
    keys: Tensor
    values: Tensor
    keep: Tensor | None

    def attend(self, queries: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        return attend_to_prompt(queries, self.keys, self.values, self.keep, sinks, scoring)


@dataclass
class Codes:
    packed: PackedCache

    def attend(self, queries: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
        out: Tensor = kv_attention(*self.packed, queries, sinks, *scoring)
        return out


Seen = FloatPrompt | Codes
