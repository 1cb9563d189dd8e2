"""The architectures, one row for each transformers model type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._gguf import GgufError, GgufFile, Metadata, quote

WINDOW_KEY = "attention.sliding_window"
WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"

_SILU = {"hidden_act": "silu"}


@dataclass(frozen=True)
class Architecture:
    # `general.architecture`.
    name: str
    model_type: str
    # Tells apart the rows that share a name. The first that applies is taken.
    applies: Callable[[GgufFile], bool] = lambda file: True
    # Config attributes that the file states, and their keys after the architecture's name.
    sizes: Mapping[str, str] = field(default_factory=dict)
    multipliers: Mapping[str, str] = field(default_factory=dict)
    # Config attributes that no file states, and the values that llama.cpp builds in.
    assumed: Mapping[str, Any] = field(default_factory=lambda: _SILU)
    # Config attributes that are true when the first layer has a certain tensor.
    biases: Mapping[str, str] = field(default_factory=dict)
    # Where its tensors' names differ from those of layout.py.
    renames: Mapping[str, str] = field(default_factory=dict)
    # The kinds of rope scaling that both llama.cpp and transformers apply to it.
    rope_types: tuple[str, ...] = ("linear", "yarn")
    # llama.cpp rotates neighbouring values of a head, where transformers pairs its two halves.
    permutes_heads: bool = False
    has_window: bool = False
    # One layer in so many sees the whole context. None if the window is on every layer.
    window_period: int | None = None
    # What the file adds to each norm's weight.
    norm_offset: float = 0.0
    # Its experts are `[experts, K, rows]` in transformers, with gate and up rows alternating.
    interleaves_experts: bool = False
    # llama.cpp wants `output.weight` even if it repeats the token table.
    needs_head: bool = False
    # llama.cpp takes the heads to add up to the hidden size.
    needs_square_query: bool = False


def _has_experts(file: GgufFile) -> bool:
    return any(name.endswith("_exps.weight") for name in file.tensors)


def _states_a_window(file: GgufFile) -> bool:
    return bool(file.metadata.get(f"llama.{WINDOW_KEY}"))


_DENSE = {"intermediate_size": "feed_forward_length"}
_ROUTED = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
# The same, for configs that call the count otherwise.
_ROUTED_NUM_EXPERTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_QWEN_EXPERTS = _ROUTED_NUM_EXPERTS | {"moe_intermediate_size": "expert_feed_forward_length"}
_ALL_LAYERS_ROUTED = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_NO_BIAS = {"attention_bias": False}
_ATTENTION_BIAS = {"attention_bias": "attn_q.bias"}
_ANY_BIAS = _ATTENTION_BIAS | {"mlp_bias": "ffn_up.bias"}
_GRANITE = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_LLAMA_STYLE: dict[str, Any] = {
    "permutes_heads": True,
    "rope_types": ("linear", "yarn", "llama3", "longrope"),
}
_POST_ATTENTION_NORM = {"post_attention_layernorm": "post_attention_norm"}

ARCHITECTURES = (
    Architecture(
        "llama", "mixtral", _has_experts, sizes=_DENSE | _ROUTED, has_window=True, **_LLAMA_STYLE
    ),
    Architecture(
        "llama", "mistral", _states_a_window, sizes=_DENSE, has_window=True, **_LLAMA_STYLE
    ),
    Architecture("llama", "llama", sizes=_DENSE, biases=_ANY_BIAS, **_LLAMA_STYLE),
    Architecture("qwen2", "qwen2", sizes=_DENSE, needs_square_query=True),
    Architecture("qwen3", "qwen3", sizes=_DENSE, assumed=_SILU | _NO_BIAS),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        sizes=_DENSE
        | _QWEN_EXPERTS
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
        assumed=_SILU | _ALL_LAYERS_ROUTED | {"norm_topk_prob": False},
        biases={"qkv_bias": "attn_q.bias"},
        needs_head=True,
        needs_square_query=True,
    ),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        sizes=_DENSE | _QWEN_EXPERTS,
        assumed=_SILU | _NO_BIAS | _ALL_LAYERS_ROUTED | {"norm_topk_prob": True},
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        sizes=_DENSE,
        assumed=_NO_BIAS
        | {
            "hidden_activation": "gelu_pytorch_tanh",
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        renames=_POST_ATTENTION_NORM,
        has_window=True,
        window_period=6,
        norm_offset=1.0,
    ),
    Architecture(
        "phi3",
        "phi3",
        sizes=_DENSE,
        rope_types=("longrope",),
        has_window=True,
        needs_square_query=True,
    ),
    Architecture(
        "granite", "granite", sizes=_DENSE, multipliers=_GRANITE, biases=_ANY_BIAS, **_LLAMA_STYLE
    ),
    Architecture(
        "granitemoe",
        "granitemoe",
        sizes=_DENSE | _ROUTED,
        multipliers=_GRANITE,
        biases=_ATTENTION_BIAS,
        **_LLAMA_STYLE,
    ),
    Architecture(
        "olmoe",
        "olmoe",
        sizes=_DENSE | _ROUTED_NUM_EXPERTS,
        assumed=_SILU | _NO_BIAS | {"norm_topk_prob": False, "clip_qkv": None},
        needs_head=True,
        needs_square_query=True,
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        sizes=_ROUTED | {"intermediate_size": "expert_feed_forward_length"},
        assumed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        renames=_POST_ATTENTION_NORM,
        has_window=True,
        window_period=2,
        interleaves_experts=True,
        needs_head=True,
    ),
)

BY_MODEL_TYPE = {row.model_type: row for row in ARCHITECTURES}


def architecture_of(file: GgufFile) -> Architecture:
    name = Metadata(file.metadata, "general").text("architecture")
    for row in ARCHITECTURES:
        if row.name == name and row.applies(file):
            return row
    known = ", ".join(dict.fromkeys(row.name for row in ARCHITECTURES))
    raise GgufError(f"unknown architecture {quote(name)}; the known ones are {known}")


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def sliding_layers(layers: int, period: int) -> list[bool]:
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


def gemma_query_scalar(layers: int, hidden_size: int, heads: int, head_size: int) -> int:
    """No file states it. The 27B model, known by its depth, differs from the other sizes."""
    return hidden_size // heads if layers == 62 else head_size
