"""A tiny random model of each causal family in transformers, with one layer of each kind."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WINDOW, POSITIONS = 160, 5, 640

_DEPTHS = """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth
    num_decoder_layers num_encoder_layers num_blocks conf_num_hidden_layers"""
# Each size, and the settings that get it if they are in use.
_NAMES_BY_SIZE = {
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers n_groups",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk num_key_value_heads
        linear_num_key_heads swa_num_key_value_heads index_n_heads indexer_n_heads index_num_heads
        n_layers_per_attn_res_block heads_per_ngram o_groups""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads num_experts
        num_local_experts n_routed_experts moe_num_experts zero_expert_num split_ngram_parts""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size
        attention_chunk_size floor_scale""",
    8: "mamba_n_heads mamba_num_heads rotary_dim mamba_d_state state_size ssm_state_size",
    16: """head_dim d_head dim_head swa_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim
        v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim query_pre_attn_scalar rel_extent""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        kv_lora_rank q_lora_rank o_lora_rank laurel_rank hidden_size_per_layer_input hc_lowrank
        index_head_dim indexer_head_dim time_step_rank mamba_dt_rank adapter_rank qk_head_dim
        router_hidden_size chunk_size mamba_chunk_size block_multiple_of""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        word_embed_proj_dim lru_width ple_embed_dim pronunciation_embed_dim shape_embed_dim""",
    96: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner
        dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size
        decoder_vocab_size ngram_vocab_size_base""",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_LENGTHS = "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"

_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
_SHARING = {"layer_types": _MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
_ROTARY = {"rope_type": "default", "rope_theta": 100.0}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_TOWERS = {"adapter_out_dim": 64}

# What the rules above get wrong, and kinds of layer that a default config leaves out.
# They go by model type, so they also serve the parts of a larger config. `...` is the default.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {"num_hidden_layers": 2, "encoder_hash_byte_group_vocab": 32},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": _MIXED
    | {
        "rope_parameters": {
            kind: _ROTARY | {"mrope_section": [3, 3, 2]} for kind in _MIXED["layer_types"]
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS | {"first_k_dense_replace": 1},
    "dory": {
        **{"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        **{"n_input_layers": 1, "n_output_layers": 1},
    },
    "dots1": _EXPERTS | _MIXED,
    "dots3_note_audio_encoder": _TOWERS | {"adapter_input_size": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {
        **{"num_key_value_heads": 4, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4},
        **{"swa_q_lora_rank": 32, "swa_kv_lora_rank": 32, "head_dim": 32},
    },
    "dots3_note_vision_encoder": _TOWERS | {"adapter_in_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARING
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_text": _SHARING
    | {"global_head_dim": 32, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 32},
    "gemma4_unified_text": _SHARING | {"global_head_dim": 32, "attention_k_eq_v": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_layers_per_stack": ..., "H_cycles": 1, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {
        **{"n_layers_per_attn_res_block": 1, "loop_num_passes": 2, "log_scaling_n_floor": 9},
        **{"loop_layer_index_start": 1, "loop_layer_index_end": 2},
    },
    "inkling2_text": {"log_scaling_n_floor": 9},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "longcat_flash": {"num_hidden_layers": ..., "num_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": _MIXED | {"head_dim": 16},
    "modernbert-decoder": {"local_attention": 2 * WINDOW, "cls_token_id": 1, "sep_token_id": 1},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": {"nemo_conv_channels": 16, "ext_pw_out_channel": 64}
    | {"depthwise_separable_out_channel": 64},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3_5_moe_text": {"head_dim": 32},
    "qwen3_5_text": {"head_dim": 32},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    # It would rescale its weights in place, which packed ones refuse.
    "rwkv": {"rescale_every": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "num_hidden_layers": 3,
    },
    "zaya": {"num_experts_per_tok": 1},
    "got_ocr2": {"vision_config": {"output_channels": 16, "mlp_dim": 96}},
}


def _layers_of_each_kind(defaults):
    """The settings that have an entry for each layer, cut to the first layer of each kind."""
    depths = [name for name in _DEPTHS.split() if isinstance(defaults.get(name), int)]
    if not depths:
        return {}
    count = defaults[depths[0]]
    lists = {
        name: values
        for name, values in defaults.items()
        if isinstance(values, list) and len(values) == count and len(set(map(str, values))) <= 4
    }
    kinds = [str([values[index] for values in lists.values()]) for index in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept * 2 if len(kept) == 1 else kept
    cut = {name: [values[index] for index in kept] for name, values in lists.items()}
    return cut | dict.fromkeys(depths, len(kept))


def _shrunk(config, own):
    """The settings that make it tiny, with `own` on top."""
    defaults = config.to_dict()
    used = {name for name, value in defaults.items() if type(value) is int and value > 0}
    settings = {name: _SIZES[name] for name in used & _SIZES.keys()}
    if "num_key_value_heads" in used and defaults["num_key_value_heads"] == defaults.get(
        "num_attention_heads"
    ):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if not defaults.get("rope_parameters"):
        settings |= dict.fromkeys(used.intersection(_LENGTHS.split()), POSITIONS)
    for name in used.intersection(["pad_token_id", "bos_token_id", "decoder_start_token_id"]):
        settings[name] = min(defaults[name], 2)
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    settings |= _layers_of_each_kind(defaults)
    if "layer_types" in own:
        depths = used.intersection(_DEPTHS.split())
        settings |= dict.fromkeys(depths, len(own["layer_types"]))
    settings |= own
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            inherited = _SETTINGS.get(part.model_type, {}) | own.get(name, {})
            settings[name] = _shrunk(part, inherited)
            settings[name] |= {"model_type": part.model_type} if part.model_type else {}
    return {name: value for name, value in settings.items() if value is not ...}


def tiny_config(family, **settings):
    make = transformers.CONFIG_MAPPING[family]
    return make(**_shrunk(make(), _SETTINGS.get(family, {}) | settings))


def with_telling_weights(model):
    """They are large enough that a wrong key, position or state shows in the logits."""
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for tensor in (*model.parameters(), *biases):
        if tensor.is_floating_point():
            noise = 0.15 * torch.randn(tensor.shape)
            if tensor.dim() <= 1:
                # A vector's own scale may matter, as that of nGPT's gains does.
                noise = tensor.data + noise * min(1, float(tensor.data.abs().max()) or 1)
            tensor.data.copy_(noise)
    return model.eval()


def tiny_family(family):
    torch.manual_seed(0)
    make = transformers.AutoModelForCausalLM.from_config
    return with_telling_weights(make(tiny_config(family), dtype=torch.float32))
