"""Nemotron-H, whose layers each do one thing: Mamba-2, attention, an MLP or experts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata, quote
from ..architecture import Architecture
from ..recurrent import (
    ATTENDING,
    MAMBA_NAMES,
    HybridDimensions,
    Mamba,
    counts_by_layer,
    place_mamba,
)
from ..routing import GroupedExperts
from ..traits import Biases, Implied, Size, Trait, Unchecked, longest_side
from ..weights import Placement
from .llama import permute_heads

_EPSILON, _RMS_EPSILON = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"
_WIDTH, _LATENT = "feed_forward_length", "moe_latent_size"
_WIDTH_FIELDS = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
_SHARED_WIDTH = "expert_shared_feed_forward_length"


class _Dimensions(HybridDimensions):
    def epsilon(self, keys: Metadata) -> float:
        return keys.number(_RMS_EPSILON if _RMS_EPSILON in keys else _EPSILON, may_be_zero=True)

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        # The converter writes these, but nothing is rotated.
        for key in ("rope.dimension_count", "rope.freq_base"):
            keys.peek(key)
        return super().read(file, keys, config)

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        keys = super().describe(config, architecture)
        return {**keys, _EPSILON: keys[_RMS_EPSILON], "rope.scaling.finetuned": False}


@dataclass(frozen=True)
class _FeedForwardLayers(Trait):
    """Those with a width. A file has them of one kind."""

    kind: str

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        widths = counts_by_layer(keys, _WIDTH, 0, longest_side(file))
        pairs = list(zip(config.layer_types, widths, strict=True))
        if any(kind == ATTENDING and width for kind, width in pairs):
            raise GgufError(
                f"{keys.name(_WIDTH)} is {quote(widths)}, but a layer with key heads has no width"
            )
        kinds = [self.kind if width else kind for kind, width in pairs]
        return {"layer_types": kinds, _WIDTH_FIELDS[self.kind]: max(*widths, 1)}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        widths = {kind: getattr(config, name) for kind, name in _WIDTH_FIELDS.items()}
        if widths.keys() <= set(config.layer_types):
            raise ValueError(f"a {architecture} GGUF cannot state both mlp and moe layers")
        return {_WIDTH: [widths.get(kind, 0) for kind in config.layer_types]}


class _LatentExperts(Trait):
    """They may work in a narrower space than the layers."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {_LATENT: keys.count(_LATENT, 0, least=0, most=longest_side(file)) or None}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_LATENT: size} if (size := config.moe_latent_size) else {}


def _adjust(placement: Placement, config: Any) -> Placement:
    return permute_heads(place_mamba(placement, config.n_groups), config)


_MAMBA = Mamba(
    heads="mamba_num_heads",
    head_size="mamba_head_dim",
    groups="n_groups",
    state_size="ssm_state_size",
    taps="conv_kernel",
)
_WITHOUT_EFFECT = (
    # The model's code does not read these, or they choose between ways to the same result.
    *("attention_bias", "mamba_proj_bias", "expand", "moe_shared_expert_overlap", "chunk_size"),
    *("use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "num_logits_to_keep"),
    # For new weights.
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    # For drafting layers, which the model does not hold.
    *("num_nextn_predict_layers", "mtp_layers_block_type"),
)
_OF_EXPERTS = (
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "n_group", "topk_group"),
    *("moe_shared_expert_intermediate_size", _LATENT, "routed_scaling_factor", "norm_topk_prob"),
)
_EITHER = (
    _Dimensions(epsilon_field="layer_norm_epsilon"),
    _MAMBA,
    Implied(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, use_bias=False),
    *map(Unchecked, _WITHOUT_EFFECT),
)
_MIXER = {
    **MAMBA_NAMES,
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    "o_proj": "attn_output",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction": "exp_probs_b",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    **{
        f"{owner}{part}_proj": f"ffn_{part}{ending}"
        for part in ("up", "down")
        for owner, ending in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
    },
}
_NAMES = {
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    **{f"mixer.{path}": name for path, name in _MIXER.items()},
}

_row = partial(Architecture, tensor_names=_NAMES, adjust=_adjust)
ROWS = (
    _row(
        "nemotron_h",
        "nemotron_h",
        (
            *_EITHER,
            _FeedForwardLayers("mlp"),
            Biases("mlp_bias", ("ffn_up", "ffn_down")),
            *map(Unchecked, _OF_EXPERTS),
        ),
    ),
    _row(
        "nemotron_h_moe",
        "nemotron_h",
        (
            *_EITHER,
            _FeedForwardLayers("moe"),
            GroupedExperts(),
            Size(
                "moe_shared_expert_intermediate_size", _SHARED_WIDTH, "blk.1.ffn_down_shexp.weight"
            ),
            _LatentExperts(),
            Implied(mlp_bias=False),
        ),
        suits=lambda config: "moe" in config.layer_types,
    ),
)
