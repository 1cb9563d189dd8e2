"""Tiny models like each of Gemma 4's released sizes."""

import transformers

import torch_metalq as mq
from tests.support.families import with_telling_weights
from tests.support.models import tiny_model

_LAYERS = ["sliding_attention", "full_attention"]
_ALL = {"sliding_window": 5, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_VARIANTS = {
    "e2b": {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 160}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "31b": _LARGE | {"num_global_key_value_heads": 1},
    "26b-a4b": _LARGE | _EXPERTS | {"num_global_key_value_heads": 1, "enable_moe_block": True},
}


def packed_gemma4(variant, layers=4, is_multimodal=False, **changes):
    """The multimodal class is the one that a released checkpoint loads as."""
    depth = {"num_hidden_layers": layers, "layer_types": _LAYERS * (layers // 2)}
    settings = _ALL | GEMMA4_VARIANTS[variant] | depth | {"eos_token_id": None} | changes
    model = tiny_model("gemma4_text", **settings)
    if is_multimodal:
        config = transformers.Gemma4Config(text_config=model.config)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with_telling_weights(model)
    for layer in model.get_decoder().layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    mq.quantize_model(model, "bf16")
    return model
