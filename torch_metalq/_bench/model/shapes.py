"""The configs of well-known models, as far as they bear on speed."""

from typing import Any


def _shape(
    model_type: str,
    layers: int,
    hidden: int,
    intermediate: int,
    heads: tuple[int, int],
    vocabulary: int,
    **others: Any,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        **others,
    }


def _granite(experts: int, top_k: int) -> dict[str, Any]:
    return {
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    }


SHAPES = {
    "llama-3-8b": _shape("llama", 32, 4096, 14336, (32, 8), 128256, tie_word_embeddings=False),
    "llama-3.2-1b": _shape("llama", 16, 2048, 8192, (32, 8), 128256),
    "smollm2-135m": _shape("llama", 30, 576, 1536, (9, 3), 49152),
    "granite-3.1-1b-a400m": _shape("granitemoe", 24, 1024, 512, (16, 8), 49155, **_granite(32, 8)),
    "tiny": _shape("llama", 2, 64, 96, (4, 2), 320),
    "tiny-moe": _shape("granitemoe", 2, 64, 32, (4, 2), 320, **_granite(4, 2)),
}
