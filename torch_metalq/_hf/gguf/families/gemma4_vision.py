"""The vision tower of Gemma 4."""

from dataclasses import replace
from typing import Any, ClassVar

import transformers

from ...._gguf import GgufFile, Metadata
from ...processors import assemble_processor
from ..projector import KIND_KEYS, Projector, shape_of
from ..weights import Placement, Transform

_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_POOLING, _USUAL_POOLING = "projector.scale_factor", 3
_EPSILON = "attention.layer_norm_epsilon"

_TOWER = "model.vision_tower"
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
# Each holds the limits of its inputs and outputs, and its weight in a module of its own.
_CLIPPED = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_IN_A_LAYER = _NORMS | _CLIPPED | {f"{path}.linear": name for path, name in _CLIPPED.items()}


def _with_colours_first(placement: Placement, side: int) -> Placement:
    """The model multiplies a flat patch whose colours come last, where a file has a filter."""
    width = placement.shape[0]
    shape = (width, 3, side, side)
    return replace(
        placement,
        shape=shape,
        model_shape=placement.shape,
        is_packable=False,
        transform=Transform(
            lambda held: held.view(width, 3, -1).mT.reshape(shape),
            lambda own: own.view(width, -1, 3).mT.reshape(shape),
        ),
    )


class _Gemma(Projector):
    name, kind_key = "gemma4v", KIND_KEYS[0]
    model_types: ClassVar = {"gemma4_text": "gemma4"}
    modules = (f"{_TOWER}.", "model.embed_vision.")
    tensor_names: ClassVar = {
        f"{_TOWER}.patch_embedder.input_proj.weight": _PATCHES,
        f"{_TOWER}.patch_embedder.position_embedding_table": _POSITIONS,
        **{f"{_TOWER}.encoder.layers.{{}}.{k}": f"v.blk.{{}}.{v}" for k, v in _IN_A_LAYER.items()},
        f"{_TOWER}.std_bias": "v.std_bias",
        f"{_TOWER}.std_scale": "v.std_scale",
        "model.embed_vision.embedding_projection": "mm.input_projection",
    }
    marks: ClassVar = {
        **{"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"},
        **{"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"},
        "video_token": "<|video|>",
    }
    # The processor insists on those around a sound, even for a picture.
    needed_marks = ("boi_token", "image_token", "eoi_token", "boa_token", "eoa_token")
    sizes: ClassVar = {
        "num_hidden_layers": "block_count",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "patch_size": "patch_size",
    }
    usual_mean, usual_deviation = 0.0, 1.0

    def read(self, file: GgufFile, keys: Metadata, text_config: Any) -> dict[str, Any]:
        found = super().read(file, keys, text_config)
        heads = found["num_attention_heads"]
        return found | {
            "num_key_value_heads": heads,
            "head_dim": found["hidden_size"] // heads,
            "rms_norm_eps": keys.number(_EPSILON),
            "pooling_kernel_size": keys.count(_POOLING, _USUAL_POOLING),
            "position_embedding_size": shape_of(file, _POSITIONS, 3)[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.tensors,
            "standardize": "v.std_bias" in file.tensors,
        }

    def describe(self, config: Any) -> dict[str, Any]:
        vision, text = config.vision_config, config.text_config
        heads, pooling = vision.num_attention_heads, vision.pooling_kernel_size
        self.require(vision, num_key_value_heads=heads, head_dim=vision.hidden_size // heads)
        self.require(vision, hidden_activation="gelu_pytorch_tanh")
        self.require_rope(vision, 100)
        direction = None if text.hidden_size_per_layer_input else "vision"
        self.require(text, use_bidirectional_attention=direction)
        return super().describe(config) | {
            # llama.cpp needs the key, and has no use for it.
            "image_size": 224,
            _EPSILON: float(vision.rms_norm_eps),
            **({} if pooling == _USUAL_POOLING else {_POOLING: pooling}),
        }

    def adjust(self, placement: Placement, config: Any) -> Placement:
        if _PATCHES in placement.names:
            return _with_colours_first(placement, config.vision_config.patch_size)
        return placement

    def make_processor(self, config: Any, keys: Metadata, **parts: Any) -> Any:
        settings = self.image_settings(keys)
        settings["pooling_kernel_size"] = config.vision_config.pooling_kernel_size
        return assemble_processor(
            transformers.Gemma4Processor,
            {"video_processor_type": "Gemma4VideoProcessor", **settings},
            image_processor=transformers.Gemma4ImageProcessorPil(**settings),
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            **parts,
        )


ROWS = (_Gemma(),)
