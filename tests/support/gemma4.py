"""Tiny models like each of Gemma 4's released sizes."""

import torch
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


def float_gemma4(variant, layers=4, is_multimodal=False, **changes):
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
    return model


def packed_gemma4(*arguments, **settings):
    model = float_gemma4(*arguments, **settings)
    mq.quantize_model(model, "bf16")
    return model


def assistant_for(model, **settings):
    """Narrower than the model, as the released ones are."""
    theirs = model.config.get_text_config()
    text = {"model_type": "gemma4_text", "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "layer_types": _LAYERS, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"vocab_size": theirs.vocab_size, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"head_dim": theirs.per_layer_config[0].head_dim, **_ALL}
    if theirs.attention_k_eq_v:
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    sizes = {"backbone_hidden_size": theirs.hidden_size, "num_centroids": 20}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, **sizes | {"centroid_intermediate_top_k": 3} | settings
    )
    assistant = with_telling_weights(transformers.Gemma4AssistantForCausalLM(config))
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(theirs.vocab_size))
    return assistant
