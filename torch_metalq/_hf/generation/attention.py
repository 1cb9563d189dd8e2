"""SDPA for a static cache: it reads only as far as the mask goes, and never repeats a key head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .caches import is_plain_static

# On the CPU, a compiled step reads the cache in whole blocks of this many positions.
BLOCK = 16

_NAME = "metalq_static_sdpa"
_EXTRAS = ("position_bias", "softcap", "s_aux", "dropout")


def _mask(*, attention_mask: Tensor | None = None, **settings: Any) -> Any:
    if attention_mask is not None and settings.get("kv_offset", 0) == 0:
        settings["kv_length"] = attention_mask.shape[-1]
    return sdpa_mask(attention_mask=attention_mask, **settings)


def _as_reductions(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For the compiler, which spreads these over the device. SDPA gives each head one worker."""
    scores = (query[..., None, :].float() * key[:, :, None].float()).sum(-1) * scale
    scores = scores.masked_fill(~mask, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    if query.is_cpu:
        # By blocks, so that values are read in order and not down their columns.
        blocks = weights.unflatten(3, (-1, BLOCK)).transpose(2, 3)[..., None]
        total = (blocks * value.unflatten(2, (-1, 1, BLOCK)).float()).sum(-2).sum(2)
    else:
        total = (weights[..., None] * value[:, :, None].float()).sum(-2)
    return (total / weights.sum(-1, keepdim=True)).to(query.dtype)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    if mask is None:
        return sdpa_attention_forward(module, query, key, value, mask, **settings)
    has_blocks = key.is_cpu and key.shape[2] % BLOCK == 0
    key, value = key[:, :, : mask.shape[-1]], value[:, :, : mask.shape[-1]]
    batch, heads, tokens, width = query.shape
    extras = [settings.get(name) for name in _EXTRAS]
    is_ordinary = all(e is None or (not isinstance(e, Tensor) and e == 0) for e in extras)
    if tokens > 1 or mask.shape[1] > 1 or mask.dtype != torch.bool or not is_ordinary:
        return sdpa_attention_forward(module, query, key, value, mask, **settings)

    # The heads that share a key head pass for its tokens.
    query = query.reshape(batch, key.shape[1], -1, width)
    scale = width**-0.5 if settings.get("scaling") is None else settings["scaling"]
    if torch.compiler.is_compiling() and (
        key.is_cuda or (has_blocks and key.shape[2] % BLOCK == 0)
    ):
        output = _as_reductions(query, key, value, mask, scale)
    else:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(batch, 1, heads, -1), None


@contextmanager
def static_attention(model: Any, cache: Any) -> Iterator[bool]:
    """Stands in for transformers' SDPA, if that is in use on a plain static cache, and says so."""
    config = model.config
    applies = (
        is_plain_static(cache)
        and config._attn_implementation == "sdpa"
        and model.is_backend_compatible()
        and not config.sub_configs
    )
    if not applies:
        yield False
        return
    config._attn_implementation = _NAME
    try:
        yield True
    finally:
        config._attn_implementation = "sdpa"


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
