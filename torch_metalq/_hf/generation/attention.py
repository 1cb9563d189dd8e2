"""SDPA for a static cache: it reads only as far as the mask goes, and never repeats a key head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..compat import attention_name, sdpa_attention_forward, sdpa_mask, set_attention_name
from .caches import is_plain_static

# On the CPU, a compiled step reads the cache in whole blocks of this many positions.
BLOCK = 16

_NAME = "metalq_static_sdpa"
_EXTRAS = ("position_bias", "softcap", "s_aux", "dropout")


def _mask(*, attention_mask: Tensor | None = None, **settings: Any) -> Any:
    if attention_mask is not None and settings.get("kv_offset", 0) == 0:
        settings["kv_length"] = attention_mask.shape[-1]
    return sdpa_mask(attention_mask=attention_mask, **settings)


def _stored(values: Tensor) -> Tensor:
    """Or inductor would compute them, rotary sines and all, again for every key."""
    return values.as_strided(values.shape, values.stride())


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return (_stored(query.float() * scale)[..., None, :] * key[:, :, None].float()).sum(-1)


def _in_parts(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For the compiler, which spreads these over the GPU. SDPA gives each head one block."""
    weights = torch.where(mask, _stored(_scores(query, key, scale)), -torch.inf).softmax(-1)
    # A matmul, since the compiler's own sum down the values' columns takes twice as long.
    return weights.to(value.dtype) @ value


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The same for the CPU, where values must be read in order and not down their columns."""
    # The compiler copies nothing for an index. A slice would be compiled again once it is whole.
    # The last block may reach past the cache, where the mask hides it.
    used = torch.arange(mask.shape[-1], device=key.device).clamp(max=key.shape[2] - 1)
    scores = _scores(query, key[:, :, used], scale) + _stored(torch.where(mask, 0.0, -torch.inf))
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    blocks = weights.unflatten(3, (-1, BLOCK)).transpose(2, 3)[..., None]
    sums: Tensor = (blocks * value[:, :, used.view(-1, 1, BLOCK)].float()).sum(-2)
    return sums.sum(2) / weights.sum(-1, keepdim=True)


def _as_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(query, *_trimmed(key, value, mask), scale=scale)


def _trimmed(key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    used = mask.shape[-1]
    return key[:, :, :used], value[:, :, :used], mask[..., : key.shape[2]]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    if mask is None:
        return sdpa_attention_forward(module, query, key, value, mask, **settings)
    batch, heads, tokens, width = query.shape
    extras = [settings.get(name) for name in _EXTRAS]
    is_ordinary = all(e is None or (not isinstance(e, Tensor) and e == 0) for e in extras)
    if tokens > 1 or mask.shape[1] > 1 or mask.dtype != torch.bool or not is_ordinary:
        return sdpa_attention_forward(module, query, *_trimmed(key, value, mask), **settings)

    attend = _as_sdpa
    if torch.compiler.is_compiling():
        if key.is_cpu and mask.shape[-1] % BLOCK == 0:
            attend = _by_blocks
        elif key.is_cuda and mask.shape[-1] == key.shape[2]:
            attend = _in_parts
    scale = width**-0.5 if settings.get("scaling") is None else settings["scaling"]
    # The heads that share a key head pass for its tokens.
    output = attend(query.reshape(batch, key.shape[1], -1, width), key, value, mask, scale)
    return output.to(query.dtype).reshape(batch, 1, heads, -1), None


@contextmanager
def static_attention(model: Any, cache: Any) -> Iterator[bool]:
    """Stands in for transformers' SDPA, if that is in use on a plain static cache, and says so."""
    config = model.config
    applies = (
        is_plain_static(cache)
        and attention_name(config) == "sdpa"
        and model.is_backend_compatible()
        and not config.sub_configs
    )
    if not applies:
        yield False
        return
    set_attention_name(config, _NAME)
    try:
        yield True
    finally:
        set_attention_name(config, "sdpa")


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
