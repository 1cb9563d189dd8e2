"""DeepSeek and the models built like it, whose keys and values come from one short latent."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata
from ..architecture import Architecture
from ..rope import ATTENTION_KEY, Rope
from ..routing import SIGMOID, SOFTMAX, GroupedExperts, LeadingDenseLayers, Scoring
from ..splitting import SPACES, SUFFIX, THREE_DIGITS, Splitting, by_case
from ..traits import (
    FEED_FORWARD,
    SILU,
    Dimensions,
    Implied,
    Required,
    Trait,
    Unchecked,
    longest_side,
)
from ..weights import Placement

_QUERY_RANK, _LATENT_RANK = "attention.q_lora_rank", "attention.kv_lora_rank"
_EXPANSION = re.compile(r"blk\.\d+\.attn_[kv]_b\.weight")

# The cased letters, but for some scripts and the mathematical alphabets.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7dc\ua7f5-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a]]"
)
_SPLITTINGS = (
    Splitting(
        ("deepseek-llm",),
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        ),
    ),
    Splitting(
        ("deepseek-v3",),
        (
            THREE_DIGITS,
            "[\u3040-\u30ff\u4e00-\u9fa5]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
        ),
        synonyms=("hunyuan-dense", "joyai-llm", "hy_v4"),
    ),
    Splitting(
        ("kimi-k2",),
        (r"\p{Han}+|" + by_case(THREE_DIGITS, f"{SUFFIX}?", but=r"\p{Han}", breaks=r"\r\n"),),
        ignores_merges=True,
    ),
)


def _ignores_query_rank(config: Any) -> bool:
    """llama.cpp knows the models whose queries have no latent by their sizes."""
    layers = config.num_hidden_layers
    return layers in (26, 27) or (layers, config.vocab_size) == (48, 128_256)


class _LatentAttention(Dimensions):
    """Newer files state the latent as one head's size, and the true sizes under other keys."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found, longest = super().read(file, keys, config), longest_side(file)
        ending = "_mla" if keys.peek("attention.key_length_mla") else ""
        whole = keys.count(f"attention.key_length{ending}", most=longest)
        if (rotated := found["head_dim"]) >= whole:
            name = keys.name("rope.dimension_count")
            raise GgufError(f"{name} is {rotated}, but should be less than a key's {whole} values")
        return found | {
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": whole - rotated,
            "v_head_dim": keys.count(f"attention.value_length{ending}", most=longest),
            "kv_lora_rank": keys.count(_LATENT_RANK, most=longest),
            "q_lora_rank": keys.count(_QUERY_RANK, 0, least=0, most=longest) or None,
        }

    def key_heads(self, keys: Metadata, heads: int) -> int:
        keys.peek("attention.head_count_kv")
        return heads

    def head_dim(self, file: GgufFile, keys: Metadata, hidden: int, heads: int) -> int:
        for key in ("attention.key_length", "attention.value_length"):
            keys.peek(key)
        return keys.count("rope.dimension_count", most=longest_side(file))

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if config.q_lora_rank and _ignores_query_rank(config):
            raise ValueError(
                f"a {architecture} GGUF of {config.num_hidden_layers} layers implies "
                f"q_lora_rank=None, but this model has {config.q_lora_rank}"
            )
        return super().describe(config, architecture) | {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            _LATENT_RANK: config.kv_lora_rank,
            _QUERY_RANK: config.q_lora_rank or 0,
        }


@dataclass(frozen=True)
class _ScoreScalingRope(Rope):
    """YaRN's magnitude goes on whole scores, and not on their rotated part alone."""

    scalings: tuple[str, ...] = ("yarn",)
    mscale_unit: float | None = 0.1

    def mscale(self, all_dim: float) -> float:
        return all_dim

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        if keys.peek("attention.temperature_scale"):
            name = keys.name("attention.temperature_scale")
            raise GgufError(f"transformers cannot apply {name} to this model")
        is_plain = found["rope_parameters"]["rope_type"] in ("default", "yarn")
        if not is_plain or keys.number(ATTENTION_KEY, 1.0) != 1:
            raise GgufError(
                f"by {keys.name('rope.scaling.type')} or {ATTENTION_KEY}, llama.cpp scales this "
                "model's scores as transformers cannot"
            )
        return found

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        keys, rope = super().describe(config, architecture), config.rope_parameters
        if rope["rope_type"] == "yarn" and (
            ATTENTION_KEY in keys or not rope.get("mscale_all_dim")
        ):
            raise ValueError(
                f"a {architecture} GGUF implies that YaRN has an mscale equal to its "
                "mscale_all_dim, and no attention_factor"
            )
        return keys


class _ListedDenseLayers(LeadingDenseLayers):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        sparse = config.num_hidden_layers - found["first_k_dense_replace"]
        kinds = ["dense"] * found["first_k_dense_replace"] + ["sparse"] * sparse
        return found | {"mlp_layer_types": kinds}

    def count(self, config: Any, architecture: str) -> int:
        if (kinds := config.mlp_layer_types) != sorted(kinds):
            raise ValueError(f"a {architecture} GGUF cannot state dense layers after sparse ones")
        return int(kinds.count("dense"))


class _GroupsByTheirBest(Trait):
    """V2 ranks each group by its best expert, where llama.cpp sums the best two."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if getattr(config, "norm_topk_prob", False):
            name = keys.name("expert_weights_norm")
            raise GgufError(f"transformers cannot apply {name} to experts chosen by a softmax")
        is_limited = getattr(config, "n_group", 1) > getattr(config, "topk_group", 1)
        return {"topk_method": "group_limited_greedy" if is_limited else "greedy"}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if config.topk_method != "greedy" and config.n_group != config.topk_group:
            raise ValueError(f"a {architecture} GGUF cannot state topk_method={config.topk_method}")
        # This model's router does not read the last of these.
        return {"expert_group_count": 1, "expert_group_used_count": 1, "expert_weights_norm": False}


def _adjust(placement: Placement, config: Any) -> Placement:
    name = placement.names[0]
    if ".attn_kv_b." in name:
        names = tuple(name.replace("_kv_b", part) for part in ("_k_b", "_v_b"))
        return replace(placement, names=names, latent=(config.qk_nope_head_dim, config.v_head_dim))
    return replace(placement, is_optional=True) if ".exp_probs_b." in name else placement


def _scores_by_sigmoid(file: GgufFile) -> bool:
    """Some files do not say, but only a sigmoid's scores come with a bias."""
    if stated := file.metadata.get("deepseek2.expert_gating_func"):
        return bool(stated != SOFTMAX)
    return any(name.endswith(".exp_probs_b.bias") for name in file.tensors)


def _is_glm(file: GgufFile) -> bool:
    return _scores_by_sigmoid(file) and file.metadata.get("tokenizer.ggml.pre") == "glm4"


_SHARED = (
    _LatentAttention(),
    FEED_FORWARD,
    SILU,
    Implied(attention_bias=False),
    Required(num_key_value_heads=lambda config: config.num_attention_heads),
    _ScoreScalingRope(),
)
_BY_SIGMOID = (GroupedExperts(), Scoring(SIGMOID), Implied(rope_interleave=True))
_row = partial(
    Architecture,
    "deepseek2",
    adjust=_adjust,
    # Some files have them beside the matrix that they were cut from.
    is_spare=lambda name, config: bool(_EXPANSION.fullmatch(name)),
)
ROWS = (
    _row(
        "deepseek_v2",
        (
            *_SHARED,
            LeadingDenseLayers(),
            GroupedExperts(),
            Scoring(SOFTMAX),
            _GroupsByTheirBest(),
            Required(mlp_bias=False),
        ),
        splittings=_SPLITTINGS,
    ),
    _row(
        "deepseek_v3",
        (*_SHARED, LeadingDenseLayers(), *_BY_SIGMOID, Unchecked("num_mtp_layers")),
        lambda file: _scores_by_sigmoid(file) and not _is_glm(file),
    ),
    _row("glm4_moe_lite", (*_SHARED, _ListedDenseLayers(), *_BY_SIGMOID), _is_glm),
)
