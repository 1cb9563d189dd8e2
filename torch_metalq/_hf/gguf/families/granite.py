"""Granite: a Llama with four multipliers."""

from functools import partial
from typing import Any

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..traits import DECODER, Experts, Trait
from .llama import ATTENTION_BIAS, MLP_BIAS, ROPE, permute_heads

_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class _Multipliers(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        neutral = {"attention_multiplier": config.head_dim**-0.5}
        return {name: keys.number(key, neutral.get(name, 1.0)) for name, key in _KEYS.items()}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {key: float(getattr(config, name)) for name, key in _KEYS.items()}


# The converter takes Granite's tokenizer for Refact's, but only that cuts out digits.
_row = partial(Architecture, adjust=permute_heads, mistaken_splittings={"refact": "gpt-2"})
ROWS = (
    _row("granite", "granite", (*DECODER, ATTENTION_BIAS, MLP_BIAS, _Multipliers(), ROPE)),
    _row(
        "granitemoe",
        "granitemoe",
        (*DECODER, Experts("num_local_experts"), ATTENTION_BIAS, _Multipliers(), ROPE),
        tensor_names={
            "block_sparse_moe.router": "ffn_gate_inp",
            "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
            "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        },
    ),
)
