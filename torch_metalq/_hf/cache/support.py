"""Which models the cache can serve, and what it needs to know of their layers."""

from typing import Any

from ..._formats.kv_tables import check_head_size
from .. import compat

_LAYER_TYPES = ("full_attention", "sliding_attention")


def _layer_types(config: Any) -> list[str]:
    if named := getattr(config, "layer_types", None):
        return list(named)
    kind = "full_attention"
    if getattr(config, "sliding_window", None):
        kind = "sliding_attention"
    elif getattr(config, "attention_chunk_size", None):
        kind = "chunked_attention"
    return [kind] * int(config.num_hidden_layers)


def _obstacle(model: Any, config: Any) -> str | None:
    def has(name: str) -> Any:
        return getattr(config, name, None)

    if model.config.is_encoder_decoder or has("add_cross_attention"):
        return "it is an encoder-decoder model"
    if has("kv_lora_rank"):
        return "it uses latent attention, which computes on what it caches"
    if has("num_kv_shared_layers") or "reuse" in (has("kv_sharing_modes") or ()):
        return "its layers share keys and values"
    if compat.is_marked_recurrent(model):
        return "it has recurrent layers"
    if others := sorted(set(_layer_types(config)) - set(_LAYER_TYPES)):
        return f"it has layers of type {', '.join(others)}"
    if not compat.uses_attention_interface(model):
        return "it does not use transformers' attention interface"
    return None


def served_config(model: Any) -> Any:
    """The config that the decoder's attention reads."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise TypeError(f"QuantKVCache needs a transformers model, got {type(model).__name__}")
    config = model.config
    config = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    if obstacle := _obstacle(model, config):
        raise ValueError(f"QuantKVCache cannot serve {type(model).__name__}: {obstacle}")
    return config


def windows(config: Any) -> list[int]:
    """How many positions a query sees in each layer; 0 for all."""
    return [config.sliding_window if k == "sliding_attention" else 0 for k in _layer_types(config)]


def head_sizes(model: Any, config: Any) -> set[int]:
    sizes = {
        module.head_dim
        for module in model.modules()
        if getattr(module, "config", None) is config and "head_dim" in vars(module)
    } or {getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads}
    for size in sizes:
        check_head_size(size)
    return sizes
