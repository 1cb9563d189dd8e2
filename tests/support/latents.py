"""Tiny models with latent attention, whose sizes differ from one another."""

from tests.support.hybrids import exact_in_bf16, packed

_SHARED = {
    **{"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16},
    **{"head_dim": 8, "num_key_value_heads": 4, "q_lora_rank": 96, "n_shared_experts": 1},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 0.7, "original_max_position_embeddings": 512}
LATENT_KINDS = {
    "deepseek_v2": _SHARED
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "rope_parameters": _YARN},
    "deepseek_v3": _SHARED,
    "glm4_moe_lite": _SHARED | {"n_group": 1, "topk_group": 1},
}


def float_latent_model(kind, **settings):
    return exact_in_bf16(kind, **LATENT_KINDS[kind] | settings)


def packed_latent_model(kind, format="bf16", **settings):
    return packed(float_latent_model(kind, **settings), format)
