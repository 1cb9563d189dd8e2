"""A transformers config as GGUF metadata."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .architectures import (
    BY_MODEL_TYPE,
    WINDOW_KEY,
    WINDOW_PATTERN_KEY,
    Architecture,
    gemma_query_scalar,
    head_size,
    sliding_layers,
)
from .rope import describe_rope


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    metadata: dict[str, Any]
    # Rope factors, which GGUF keeps as tensors.
    tensors: dict[str, Tensor]


def _check_assumptions(config: Any, architecture: Architecture, size: int) -> None:
    """What no file states must be what its reader will assume."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    assumed = dict(architecture.assumed)
    if architecture.name == "gemma3":
        layers = config.num_hidden_layers
        assumed["query_pre_attn_scalar"] = gemma_query_scalar(layers, hidden, heads, size)
    if architecture.needs_square_query:
        assumed["head_dim"] = hidden // heads
    if architecture.name == "olmoe":
        assumed["num_key_value_heads"] = heads
    for name, value in assumed.items():
        if (own := getattr(config, name, value)) != value:
            raise ValueError(
                f"a {architecture.name} GGUF implies {name}={value!r}, but this model has {own!r}"
            )


def _describe_windows(config: Any, architecture: Architecture) -> dict[str, Any]:
    window = getattr(config, "sliding_window", None)
    slides = [kind != "full_attention" for kind in getattr(config, "layer_types", None) or ()]
    if not architecture.has_window:
        if getattr(config, "use_sliding_window", False) and window and any(slides or [True]):
            raise ValueError(f"a {architecture.name} GGUF cannot state a sliding window")
        return {}
    if architecture.window_period is None:
        return {WINDOW_KEY: window} if window else {}
    if slides == sliding_layers(len(slides), architecture.window_period):
        return {WINDOW_KEY: window}
    # Older releases of llama.cpp read a period, but pass over a list.
    periods = (n for n in range(len(slides) + 1) if slides == sliding_layers(len(slides), n))
    return {WINDOW_KEY: window, WINDOW_PATTERN_KEY: next(periods, slides)}


def describe_config(config: Any) -> Description:
    architecture = BY_MODEL_TYPE.get(config.model_type)
    if architecture is None:
        raise ValueError(
            f"a {config.model_type} model cannot be saved as GGUF; those that can are "
            f"{', '.join(sorted(BY_MODEL_TYPE))}"
        )
    size = head_size(config)
    _check_assumptions(config, architecture, size)
    rope, tensors = describe_rope(config, architecture, size)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        **{key: getattr(config, name) for name, key in architecture.sizes.items()},
        **{key: float(getattr(config, name)) for name, key in architecture.multipliers.items()},
        **_describe_windows(config, architecture),
        **rope,
    }
    if architecture.name == "gemma3" and config.final_logit_softcapping:
        keys["final_logit_softcapping"] = float(config.final_logit_softcapping)
    metadata = {f"{architecture.name}.{key}": value for key, value in keys.items()}
    return Description(architecture, metadata, tensors)


def check_exportable(config: Any) -> None:
    """Raise ValueError, with the reason, unless `save_gguf` can write a model of this config."""
    describe_config(config)
