"""Which models a QuantKVCache can serve, and what their configs say of their layers."""

from typing import Any

from ..._formats.kv_tables import check_head_size
from .. import compat

_ATTENDING = {"full_attention", "sliding_attention", "hybrid", "hybrid_sliding"}
_RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_STATELESS = {"mlp", "moe"}


def _layer_types(config: Any) -> list[str]:
    if named := getattr(config, "layer_types", None):
        return list(named)
    kind = "full_attention"
    if getattr(config, "sliding_window", None):
        kind = "sliding_attention"
    elif getattr(config, "attention_chunk_size", None):
        kind = "chunked_attention"
    return [kind] * int(config.num_hidden_layers)


def sharing_modes(config: Any) -> list[str | None]:
    """By layer: "store" if later ones attend to its keys and values, and "reuse" for those."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return list(modes)
    # Older releases only count the last layers, which use the last earlier one of their type.
    types, shared = _layer_types(config), getattr(config, "num_kv_shared_layers", None) or 0
    own = types[: len(types) - shared]
    stored = {kind: index for index, kind in enumerate(own) if kind in types[len(own) :]}.values()
    return [
        *("store" if index in stored else None for index in range(len(own))),
        *["reuse"] * shared,
    ]


def _obstacle(model: Any, config: Any) -> str | None:
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", None):
        return "it is an encoder-decoder model"
    if getattr(config, "kv_lora_rank", None):
        return "it uses latent attention, which computes on what it caches"
    types = _layer_types(config)
    if others := sorted(set(types) - _ATTENDING - _RECURRENT - _STATELESS):
        return f"it has layers of type {', '.join(others)}"
    if compat.is_marked_recurrent(model) and _RECURRENT.isdisjoint(types):
        return "it has recurrent layers, whose state is not in one of transformers' caches"
    modes = sharing_modes(config)
    if not any(t in _ATTENDING and m != "reuse" for t, m in zip(types, modes, strict=False)):
        return "it has no keys and values to store"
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


def head_sizes(model: Any, config: Any) -> set[int]:
    # A recurrent layer has heads too, but does not say whether it is causal.
    sizes = {
        module.head_dim
        for module in model.modules()
        if getattr(module, "config", None) is config
        and "head_dim" in vars(module)
        and (hasattr(module, "is_causal") or _RECURRENT.isdisjoint(_layer_types(config)))
    } or {getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads}
    for size in sizes:
        check_head_size(size)
    return sizes
