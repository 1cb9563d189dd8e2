"""Checkpoints that mlx-lm quantizes, and what MLX itself makes of them."""

import json
import os
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.families import VOCABULARY, tiny_config, with_telling_weights
from tests.support.tools import missing

_WIDE = {"intermediate_size": 128}
_UNSCALED = {"rope_scaling": None}
_HEADS = {"head_dim": 16}
_TWO_KINDS = {"sliding_window_pattern": 2}
_GEMMA4 = {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_MAMBA = {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
_UNTIED = {"tie_word_embeddings": False}
_FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "no_rope_layers": ...,
    "layer_types": ["chunked_attention"] * 3 + ["full_attention"],
    "moe_layers": ...,
}
_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
# What mlx-lm needs of a tiny model's config, beyond what tiny_config gives.
_SIZES = {
    "deepseek_v3": {"qk_nope_head_dim": 32},
    "gemma3": {"tie_word_embeddings": True},
    "gpt_oss": _ROTARY,
    "granite": _WIDE,
    "granitemoe": _WIDE,
    "granitemoehybrid/dense": {"num_local_experts": 0, "shared_intermediate_size": 96},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "llama4": {"text_config": {"num_experts_per_tok": 1} | _ROTARY | _FOUR_LAYERS},
    "mistral3": _UNTIED,
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
_PUBLISHED = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere2": _TWO_KINDS,
    "exaone4": _HEADS | _UNSCALED | {"sliding_window_pattern": "LG"},
    "gemma3": _TWO_KINDS,
    "gemma3_text": _TWO_KINDS,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4 | {"hidden_size_per_layer_input": 0},
    "glm4_moe": _HEADS | _UNSCALED,
    "granitemoehybrid": _MAMBA,
    "granitemoehybrid/dense": _MAMBA,
    "lfm2": {"block_dim": 64},
    "llama4": _UNSCALED,
    "mamba2": {"intermediate_size": 128},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 16},
    "olmo3": {"rope_theta": 500000.0},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2},
    "qwen3_moe": _HEADS,
    "qwen3_next": {"full_attention_interval": 2},
}


def _mlx():
    if find_spec("mlx_lm") is None:
        missing("mlx-lm")
    # On Linux it would run a C++ compiler for each fused function.
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
    import mlx.core
    import mlx_lm.utils

    return mlx.core, mlx_lm


def save_small_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.save_pretrained(folder)


def convert(source, folder, **settings):
    """As `mlx_lm.convert -q` does."""
    _mlx()[1].convert(str(source), str(folder), **{"quantize": True} | settings)
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _as_published(stored, config, family):
    """mlx-lm reads the names of published configs, many of which transformers has since changed."""
    text, own = stored.get("text_config", stored), config.get_text_config()
    rotary = text.get("rope_parameters") or {}
    text |= {key: rotary[key] for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    text |= {old: text[new] for old, new in own.attribute_map.items() if new in text}
    text |= _PUBLISHED.get(family, {})
    stored.setdefault("vocab_size", VOCABULARY)


def _experts_in_mxfp4(tensors):
    """As gpt-oss is published."""
    mx, _ = _mlx()
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        rows = mx.array(tensors.pop(key).mT.float().contiguous().numpy())
        codes, scales = (torch.from_numpy(np.array(t)) for t in mx.quantize(rows, mode="mxfp4"))
        tensors[f"{key}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = scales


def save_family(family, folder, **settings):
    """A tiny model in bfloat16, as its makers would publish it."""
    torch.manual_seed(0)
    kind = family.partition("/")[0]
    config = tiny_config(kind, **_SIZES.get(family, {}) | settings)
    is_whole = "vision_config" in config.sub_configs
    auto = (
        transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    )
    with_telling_weights(auto.from_config(config)).bfloat16().save_pretrained(
        folder, save_original_format=kind != "qwen3_5_moe"
    )
    save_small_tokenizer(folder)
    edit_config(folder, lambda stored: _as_published(stored, config, family))
    if kind == "gpt_oss":
        edit_tensors(folder, _experts_in_mxfp4)
        edit_config(folder, lambda c: c.update(quantization_config={"quant_method": "mxfp4"}))
    return folder


def _in_float32(folder):
    mx, mlx_lm = _mlx()
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    return model


def mlx_logits(folder, ids):
    mx, _ = _mlx()
    return torch.from_numpy(np.array(_in_float32(folder)(mx.array(ids.tolist()))))


def mlx_weights(folder):
    """Each quantized matrix by its layer's name, decoded in float32."""
    mx, _ = _mlx()
    for name, layer in _in_float32(folder).named_modules():
        if "scales" in layer:
            decode = partial(mx.dequantize, group_size=layer.group_size, bits=layer.bits)
            decode = partial(decode, mode=layer.mode, dtype=mx.float32)
            if "global_scale" in layer:
                experts = zip(layer.weight, layer.scales, layer.global_scale, strict=True)
                values = mx.stack([decode(*own, global_scale=scale) for *own, scale in experts])
            else:
                values = decode(layer.weight, layer.scales, layer.get("biases"))
            yield name, torch.from_numpy(np.array(values))
