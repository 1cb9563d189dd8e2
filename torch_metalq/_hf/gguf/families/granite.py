"""Granite: a Llama with four multipliers."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata
from ..architecture import Architecture
from ..traits import ATTENTION_BIAS, DECODER, SPARSE_DECODER, Experts, Size, Trait
from ..weights import Placement
from .llama import MLP_BIAS, ROPE, permute_heads

_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_SWITCH = "rope.scaling.finetuned"
_SHARED_EXPERT = Size(
    "shared_intermediate_size", "expert_shared_feed_forward_length", "blk.0.ffn_down_shexp.weight"
)


class _Multipliers(Trait):
    """To llama.cpp, zero means that there is none."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        neutral = {"attention_multiplier": config.head_dim**-0.5}
        return {
            name: keys.number(key, 0.0, may_be_zero=key != "logit_scale") or neutral.get(name, 1.0)
            for name, key in _KEYS.items()
        }

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        for name in _KEYS:
            if (value := getattr(config, name)) <= 0:
                raise ValueError(f"a {architecture} GGUF cannot state {name}={value!r}")
        return {key: float(getattr(config, name)) for name, key in _KEYS.items()}


class _AlwaysRotates(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if not keys.flag(_ROPE_SWITCH, True):
            raise GgufError(
                f"{keys.name(_ROPE_SWITCH)} is false, which switches rotary embeddings off, and "
                "transformers' Granite cannot run without them"
            )
        return {}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return self.read(file, keys, config)


def _part_shared_expert(placement: Placement, config: Any) -> Placement:
    """The model holds its gate and up rows in one matrix."""
    name = placement.names[0]
    if ".ffn_gate_up_shexp." not in name:
        return permute_heads(placement, config)
    names = tuple(name.replace("gate_up", part) for part in ("gate", "up"))
    return replace(placement, names=names, heights=(config.shared_intermediate_size,) * 2)


_SPARSE = (*SPARSE_DECODER, Experts("num_local_experts"), ATTENTION_BIAS, _Multipliers(), ROPE)
_SPARSE_NAMES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
# The converter takes Granite's tokenizer for Refact's, but only that cuts out digits.
_row = partial(Architecture, adjust=permute_heads, mistaken_splittings={"refact": "gpt-2"})
ROWS = (
    _row(
        "granite",
        "granite",
        (*DECODER, ATTENTION_BIAS, MLP_BIAS, _Multipliers(), _AlwaysRotates(), ROPE),
    ),
    _row("granitemoe", "granitemoe", _SPARSE, tensor_names=_SPARSE_NAMES),
    _row(
        "granitemoe",
        "granitemoeshared",
        (*_SPARSE, _SHARED_EXPERT),
        lambda file: _SHARED_EXPERT.tensor in file.tensors,
        tensor_names=_SPARSE_NAMES,
        adjust=_part_shared_expert,
    ),
)
