"""Tiny models with recurrent layers, whose sizes all differ from one another."""

import torch

import torch_metalq as mq
from tests.support.families import with_telling_weights
from tests.support.models import tiny_model

_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.375}
_DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 24, "linear_value_head_dim": 16},
    "rope_parameters": _ROTARY,
}
_IMAGE_POSITIONS = {"rope_parameters": _ROTARY | {"mrope_section": [2, 2, 2]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 128}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}

DELTA_NET_KINDS = {
    "qwen3_5_text": _DELTA_NET | _IMAGE_POSITIONS,
    "qwen3_5_moe_text": _DELTA_NET | _IMAGE_POSITIONS | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
}
HYBRID_KINDS = DELTA_NET_KINDS | {
    "lfm2": _CONVOLVING | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVING | _EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": {
        **{"layer_types": ["linear_attention", "full_attention"], "mamba_chunk_size": 8},
        **{"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 24, "mamba_n_groups": 1},
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32},
        "residual_multiplier": 0.5,
    },
    "nemotron_h": {
        **{"layers_block_type": ["linear_attention", "mlp", "full_attention"], "chunk_size": 8},
        **{"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 24, "n_groups": 2},
        # Some releases clamp a time step to this in a prompt, but not afterwards.
        **{"num_hidden_layers": 3, "time_step_min": 1e-12},
    },
}


def exact_in_bf16(kind, **settings):
    torch.manual_seed(0)
    settings = {"tie_word_embeddings": False, "eos_token_id": None} | settings
    model = with_telling_weights(tiny_model(kind, **settings))
    for name, parameter in model.named_parameters():
        # Slow enough that a state still shows many tokens later.
        if name.endswith("A_log"):
            parameter.data.uniform_(-3, 0)
        # Packing as bf16 then changes no weight, so a float copy is an exact reference.
        parameter.data.copy_(parameter.bfloat16())
    model.generation_config.pad_token_id = 0
    return model


def packed(model, format="bf16"):
    mq.quantize_model(model, format)
    return model


def float_hybrid(kind, **settings):
    return exact_in_bf16(kind, **HYBRID_KINDS[kind] | settings)


def packed_hybrid(kind, format="bf16", **settings):
    return packed(float_hybrid(kind, **settings), format)
