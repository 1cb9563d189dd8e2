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

_NAME = "metalq_static_sdpa"
_EXTRAS = ("position_bias", "softcap", "s_aux", "dropout")


def _mask(*, kv_length: int, attention_mask: Tensor | None = None, **settings: Any) -> Any:
    if attention_mask is not None:
        kv_length = attention_mask.shape[-1]
    return sdpa_mask(kv_length=kv_length, attention_mask=attention_mask, **settings)


def _as_reductions(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For the compiler, which spreads these over the GPU. SDPA gives a head only one block."""
    scores = (query[..., None, :].float() * key[:, :, None].float()).sum(-1) * scale
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return (weights[..., None] * value[:, :, None].float()).sum(-2).to(query.dtype)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    if mask is None:
        return sdpa_attention_forward(module, query, key, value, mask, **settings)
    key, value = key[:, :, : mask.shape[-1]], value[:, :, : mask.shape[-1]]
    batch, heads, tokens, width = query.shape
    extras = [settings.get(name) for name in _EXTRAS]
    is_ordinary = all(e is None or (not isinstance(e, Tensor) and e == 0) for e in extras)
    if tokens > 1 or mask.shape[1] > 1 or mask.dtype != torch.bool or not is_ordinary:
        return sdpa_attention_forward(module, query, key, value, mask, **settings)

    # The heads that share a key head pass for its tokens.
    query = query.reshape(batch, key.shape[1], -1, width)
    scale = width**-0.5 if settings.get("scaling") is None else settings["scaling"]
    if query.is_cuda and torch.compiler.is_compiling():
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
