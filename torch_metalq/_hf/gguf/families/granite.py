"""Granite: a Llama with four multipliers, and from Granite 4 on with Mamba-2 in most layers."""

from collections import ChainMap
from dataclasses import replace
from functools import partial
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata
from ..architecture import Architecture
from ..recurrent import ATTENDING, MAMBA_NAMES, HybridDimensions, Mamba, place_mamba
from ..traits import (
    ATTENTION_BIAS,
    DECODER,
    EXPERT_TENSOR,
    FEED_FORWARD,
    SHARED_EXPERT_WIDTH,
    SILU,
    SPARSE_DECODER,
    Dimensions,
    Experts,
    Implied,
    Required,
    Trait,
    Unchecked,
    check_same,
)
from ..weights import Placement
from .llama import MLP_BIAS, ROPE, permute_heads

_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_SWITCH = "rope.scaling.finetuned"
_SHARED_EXPERT = replace(SHARED_EXPERT_WIDTH, attribute="shared_intermediate_size")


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
    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if not keys.flag(_ROPE_SWITCH, True):
            raise GgufError(
                f"{keys.name(_ROPE_SWITCH)} is false, which switches rotary embeddings off, and "
                "transformers' Granite cannot run without them"
            )
        return {}


def _part_shared_expert(placement: Placement, config: Any) -> Placement:
    """The model holds its gate and up rows in one matrix."""
    name = placement.names[0]
    if ".ffn_gate_up_shexp." not in name:
        return permute_heads(placement, config)
    names = tuple(name.replace("gate_up", part) for part in ("gate", "up"))
    return replace(placement, names=names, heights=(config.shared_intermediate_size,) * 2)


class _MayRotate(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {"position_embedding_type": "rope" if keys.flag(_ROPE_SWITCH, True) else "nope"}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_ROPE_SWITCH: config.position_embedding_type == "rope"}


class _OptionalExperts(Trait):
    """Without them, the shared expert is written as a plain MLP."""

    _traits = (Experts("num_local_experts"), replace(FEED_FORWARD, tensor=EXPERT_TENSOR))

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if keys.count("expert_count", 0, least=0):
            parts = (trait.read(file, keys, config) for trait in (*self._traits, _SHARED_EXPERT))
            return dict(ChainMap(*parts))
        width = FEED_FORWARD.read(file, keys, config)[FEED_FORWARD.attribute]
        widths = dict.fromkeys((FEED_FORWARD.attribute, _SHARED_EXPERT.attribute), width)
        return {**widths, "num_local_experts": 0, "num_experts_per_tok": 0}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        parts = (trait.describe(config, architecture) for trait in (*self._traits, _SHARED_EXPERT))
        keys = dict(ChainMap(*parts))
        if config.num_local_experts:
            return keys
        return keys | {"expert_used_count": 0, FEED_FORWARD.key: config.shared_intermediate_size}


class _OneGroup(Mamba):
    """Some releases of transformers would normalise several groups together, unlike llama.cpp."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        check_same(keys, "ssm.group_count", 1, "the count that all its releases agree on")
        check_same(keys, "ssm.inner_size", 2 * config.hidden_size, "twice the embedding length")
        return found


def _adjust_hybrid(placement: Placement, config: Any) -> Placement:
    placement = _part_shared_expert(place_mamba(placement, config.mamba_n_groups), config)
    if config.num_local_experts:
        return placement
    return replace(placement, names=tuple(name.replace("_shexp", "") for name in placement.names))


def _only_attends(config: Any, with_experts: bool) -> bool:
    return set(config.layer_types) == {ATTENDING} and bool(config.num_local_experts) == with_experts


_FOURTH = (SILU, _OptionalExperts(), ATTENTION_BIAS, _Multipliers(), _MayRotate(), ROPE)
_HYBRID = (
    HybridDimensions(),
    *_FOURTH,
    _OneGroup("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"),
    Implied(mamba_expand=2, mamba_conv_bias=True, mamba_proj_bias=False),
    Required(mamba_n_groups=1),
    Unchecked("mamba_chunk_size"),
)
_MAMBA_FIELDS = (
    "n_heads",
    "d_head",
    "n_groups",
    "d_state",
    "d_conv",
    "expand",
    "chunk_size",
    "conv_bias",
    "proj_bias",
)
_WITHOUT_MAMBA = (
    Dimensions(),
    *_FOURTH,
    Required(position_embedding_type="rope"),
    *(Unchecked(f"mamba_{name}") for name in _MAMBA_FIELDS),
    Unchecked("time_step_limit"),
)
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
_fourth = partial(
    _row,
    model_type="granitemoehybrid",
    tensor_names=_SPARSE_NAMES | {f"mamba.{path}": name for path, name in MAMBA_NAMES.items()},
    adjust=_adjust_hybrid,
)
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
    _fourth("granitehybrid", traits=_HYBRID),
    # llama.cpp cannot run a hybrid without Mamba layers, so it is saved as the model it equals.
    *(
        _fourth(
            name,
            traits=_WITHOUT_MAMBA,
            applies=lambda file: False,
            suits=partial(_only_attends, with_experts=name == "granitemoe"),
        )
        for name in ("granite", "granitemoe")
    ),
)
