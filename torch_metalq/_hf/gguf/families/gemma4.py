"""Gemma 4, whose sliding and full layers have heads of different sizes and numbers."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ...._gguf import GgufError, GgufFile, Metadata, quote
from ..architecture import Architecture
from ..rope import FIXED_FACTORS, LOCAL_BASE_KEY, Rope, partial_rotary_factor
from ..traits import (
    EXPERT_WIDTH,
    QKV_BIAS_ON_LOADING,
    WINDOW_KEY,
    WINDOW_PATTERN_KEY,
    Dimensions,
    Experts,
    Implied,
    Trait,
    Unchecked,
    check_same,
    layer_counts,
    longest_side,
    sliding_layers,
)
from ..weights import Placement, layer_of
from .gemma import CappedLogits

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SHARED_KEY = "attention.shared_kv_layers"
_KEY_HEADS_KEY = "attention.head_count_kv"
_PER_LAYER_KEY = "embedding_length_per_layer_input"
_KEYS_AND_VALUES = re.compile(r"blk\.\d+\.attn_(k|v|k_norm)\.weight")
# A frequency that is divided by this is as good as zero.
_UNROTATED = 1e30


def _own_layers(config: Any) -> int:
    """How many compute their own keys and values. The others follow them."""
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _fault_in_layers(kinds: list[str], own: int) -> str | None:
    if kinds[-1] != _FULL or _SLIDING not in kinds:
        return "it should have sliding layers, and end with a full one"
    if own < len(kinds) and kinds[max(own - 2, 0) : own] != [_SLIDING, _FULL]:
        # llama.cpp takes those two, and transformers the last of each kind.
        return "the layers that share keys and values should follow a sliding and then a full one"
    return None


class _Layers(Dimensions):
    """The dimensions, and which layers slide or share keys and values."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        layers, heads = found["num_hidden_layers"], found["num_attention_heads"]
        kinds = [_SLIDING if slides else _FULL for slides in sliding_layers(keys, layers, 6)]
        shared = keys.count(_SHARED_KEY, 0, least=0, most=layers - 1)
        if fault := _fault_in_layers(kinds, layers - shared):
            raise GgufError(f"by {keys.name(WINDOW_PATTERN_KEY)} and {_SHARED_KEY}, {fault}")
        listed = layer_counts(keys, _KEY_HEADS_KEY, layers, heads, most=heads)
        counts = dict(zip(kinds, listed, strict=True))
        if listed != [counts[kind] for kind in kinds] or any(heads % n for n in listed):
            raise GgufError(
                f"{keys.name(_KEY_HEADS_KEY)} should divide its {heads} heads, and be the same for "
                f"layers of one kind, but is {quote(listed)}"
            )
        size = keys.count("attention.key_length_swa", most=longest_side(file))
        check_same(keys, "attention.value_length_swa", size, "the keys' length")
        full = {"head_dim": found["head_dim"], "num_key_value_heads": counts[_FULL]}
        values = (f"blk.{kinds.index(_FULL)}.attn_{part}.weight" for part in ("v", "qkv"))
        return found | {
            "head_dim": size,
            "num_key_value_heads": counts[_SLIDING],
            "per_layer_config": {i: dict(full) for i, kind in enumerate(kinds) if kind == _FULL},
            "layer_types": kinds,
            "sliding_window": keys.count(WINDOW_KEY),
            "num_kv_shared_layers": shared,
            "attention_k_eq_v": not any(name in file.tensors for name in values),
        }

    def key_heads(self, keys: Metadata, heads: int) -> int:
        return heads

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        kinds = config.layer_types
        if fault := _fault_in_layers(kinds, _own_layers(config)):
            raise ValueError(f"a {architecture} GGUF cannot state this model's layers: {fault}")
        sliding, full = (config.of_layers(kind) for kind in (_SLIDING, _FULL))
        counts = {_SLIDING: sliding.num_key_value_heads, _FULL: full.num_key_value_heads}
        keys = super().describe(full, architecture)
        if counts[_SLIDING] != counts[_FULL]:
            keys[_KEY_HEADS_KEY] = [counts[kind] for kind in kinds]
        return keys | {
            "attention.key_length_swa": sliding.head_dim,
            "attention.value_length_swa": sliding.head_dim,
            WINDOW_KEY: config.sliding_window,
            WINDOW_PATTERN_KEY: [kind == _SLIDING for kind in kinds],
            _SHARED_KEY: config.num_kv_shared_layers,
        }


class _FeedForward(Trait):
    """It may be twice as wide in the layers that share keys and values."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        key, layers = "feed_forward_length", config.num_hidden_layers
        sizes = layer_counts(keys, key, layers, most=longest_side(file))
        is_doubled = sizes[-1] != sizes[0]
        if sizes != self._sizes(config, sizes[0], is_doubled):
            raise GgufError(
                f"{keys.name(key)} may only double, where layers begin to share keys and values, "
                f"but is {quote(sizes)}"
            )
        return {"intermediate_size": sizes[0], "use_double_wide_mlp": is_doubled}

    def _sizes(self, config: Any, size: int, is_doubled: bool) -> list[int]:
        return [size] * _own_layers(config) + [size << is_doubled] * config.num_kv_shared_layers

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        sizes = self._sizes(config, config.intermediate_size, config.use_double_wide_mlp)
        return {"feed_forward_length": sizes if len(set(sizes)) > 1 else sizes[0]}


class _PerLayerEmbeddings(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        size = keys.count(_PER_LAYER_KEY, 0, least=0, most=longest_side(file))
        return {
            "hidden_size_per_layer_input": size,
            "vocab_size_per_layer_input": config.vocab_size,
            # No file states it. In the sizes without this table, an image's tokens see each other.
            "use_bidirectional_attention": None if size else "vision",
        }

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if config.use_bidirectional_attention == "all":
            raise ValueError(f"a {architecture} GGUF cannot state bidirectional attention")
        size = getattr(config, "hidden_size_per_layer_input", 0) or 0
        rows = getattr(config, "vocab_size_per_layer_input", 0)
        if size and rows != config.vocab_size:
            raise ValueError(
                f"a {architecture} GGUF implies vocab_size_per_layer_input={config.vocab_size}, "
                f"but this model has {rows}"
            )
        return {_PER_LAYER_KEY: size}


class _OptionalExperts(Trait):
    """They run beside the dense MLP, in every layer or in none."""

    _PARTS = (
        Experts("num_experts", chosen="top_k_experts"),
        EXPERT_WIDTH,
    )

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if "blk.0.ffn_gate_inp.weight" not in file.tensors:
            return {}
        found = [part.read(file, keys, config) for part in self._PARTS]
        return {"enable_moe_block": True, **found[0], **found[1]}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if not hasattr(config, "enable_moe_block"):
            return {}
        found = [part.describe(config, architecture) for part in self._PARTS]
        return found[0] | found[1] if config.enable_moe_block else {}


class _ProportionalRope(Trait):
    """Full layers rotate only their highest frequencies, which a file says with huge factors."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        size = config.per_layer_config[config.num_hidden_layers - 1]["head_dim"]
        check_same(keys, "rope.dimension_count_swa", config.head_dim, "those layers' head size")
        if FIXED_FACTORS not in file.tensors:
            raise GgufError(f"it lacks the tensor {FIXED_FACTORS}")
        stated = Rope().read(file, keys, SimpleNamespace(head_dim=size))["rope_parameters"]
        factors = stated["short_factor"]
        count = sum(factor < _UNROTATED / 2 for factor in factors)
        if set(factors[:count]) != {factors[0]} or stated["attention_factor"] != 1:
            raise GgufError(
                f"transformers can apply {FIXED_FACTORS} to this model only if it repeats one "
                "factor before those that stop rotation, and no attn_factor is stated"
            )
        full = {
            "rope_type": "proportional",
            "rope_theta": stated["rope_theta"],
            "partial_rotary_factor": partial_rotary_factor(2 * count, size),
            **({} if factors[0] == 1 else {"factor": factors[0]}),
        }
        sliding = {"rope_type": "default", "rope_theta": keys.number(LOCAL_BASE_KEY, 10_000.0)}
        return {"rope_parameters": {_FULL: full, _SLIDING: sliding}}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        full, sliding = config.rope_parameters[_FULL], config.rope_parameters[_SLIDING]
        if sliding["rope_type"] != "default" or full["rope_type"] != "proportional":
            raise ValueError(
                f"a {architecture} GGUF implies 'default' rope for sliding layers and "
                f"'proportional' for full ones, but this model has {sliding['rope_type']!r} and "
                f"{full['rope_type']!r}"
            )
        size = config.of_layers(_FULL).head_dim
        factors = torch.full((size // 2,), _UNROTATED, dtype=torch.float32, device="cpu")
        factors[: int(full.get("partial_rotary_factor", 1.0) * size // 2)] = full.get("factor", 1.0)
        return {
            "rope.freq_base": float(full["rope_theta"]),
            "rope.dimension_count": size,
            LOCAL_BASE_KEY: float(sliding["rope_theta"]),
            "rope.dimension_count_swa": config.of_layers(_SLIDING).head_dim,
            FIXED_FACTORS: factors,
        }


def _adjust(placement: Placement, config: Any) -> Placement:
    stem = placement.names[0].removesuffix(".weight")
    if stem.endswith(".scale"):
        placement = replace(placement, names=(stem,))
    if placement.key.endswith(("layer_scalar", "per_expert_scale")):
        return replace(placement, is_optional=True, default=1.0)
    return replace(placement, is_written_whole=True)


def _is_unused_by_a_sharing_layer(name: str, config: Any) -> bool:
    """The original checkpoints have these too."""
    return bool(_KEYS_AND_VALUES.fullmatch(name)) and (layer_of(name) or 0) >= _own_layers(config)


_row = partial(
    Architecture,
    "gemma4",
    traits=(
        _Layers(),
        _FeedForward(),
        _PerLayerEmbeddings(),
        _OptionalExperts(),
        Implied(hidden_activation="gelu_pytorch_tanh"),
        *QKV_BIAS_ON_LOADING,
        # The tensors say it.
        Unchecked("attention_k_eq_v"),
        _ProportionalRope(),
        CappedLogits(),
    ),
    per_layer=("head_dim", "num_key_value_heads"),
    tensor_names={
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    },
    adjust=_adjust,
    is_spare=_is_unused_by_a_sharing_layer,
    merging_tokenizer="gemma4",
)
ROWS = (
    _row("gemma4_text"),
    # The same model without experts or per-layer embeddings, so its files load as the other.
    _row("gemma4_unified_text", applies=lambda file: False),
)
