"""The vision tower of Qwen3-VL and Qwen3.5."""

import math
from dataclasses import fields, replace
from typing import Any, ClassVar

import transformers

from ...._gguf import GgufError, GgufFile, Metadata
from ...processors import assemble_processor
from ..projector import KIND_KEYS, Projector, shape_of
from ..weights import Placement, Transform

_POSITIONS, _DEEPSTACK = "v.position_embd.weight", "is_deepstack_layers"
# A picture counts as a video of this many equal frames.
_FRAMES = 2
# What the released processors allow a picture. No converted file states it.
_FEWEST_TOKENS, _MOST_TOKENS = 64, 16384

_TENSOR_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "blocks.{}.norm1": "v.blk.{}.ln1",
    "blocks.{}.norm2": "v.blk.{}.ln2",
    "blocks.{}.attn.qkv": "v.blk.{}.attn_qkv",
    "blocks.{}.attn.proj": "v.blk.{}.attn_out",
    "blocks.{}.mlp.linear_fc1": "v.blk.{}.ffn_up",
    "blocks.{}.mlp.linear_fc2": "v.blk.{}.ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    # Qwen3-VL also merges some layers' outputs, which the first layers of its text model add in.
    "deepstack_merger_list.{}.norm": "v.deepstack.{}.norm",
    "deepstack_merger_list.{}.linear_fc1": "v.deepstack.{}.fc1",
    "deepstack_merger_list.{}.linear_fc2": "v.deepstack.{}.fc2",
}


def _by_frame(placement: Placement) -> Placement:
    """The patches' filter is `[width, colours, frames, ...]`, and a file has one for each frame."""
    width, colours, frames, *patch = placement.shape
    shape = (width, frames * colours, *patch)
    return replace(
        placement,
        names=(placement.names[0], f"{placement.names[0]}.1"),
        shape=shape,
        model_shape=placement.shape,
        transform=Transform(
            lambda held: held.view(width, frames, colours, -1).transpose(1, 2).reshape(shape),
            lambda own: own.view(width, colours, frames, -1).transpose(1, 2).reshape(shape),
        ),
    )


def _deepstack_layers(config: Any) -> list[int]:
    """Qwen3.5 has none."""
    return list(getattr(config.vision_config, "deepstack_visual_indexes", ()))


class _Qwen(Projector):
    name, kind_key = "qwen3vl_merger", KIND_KEYS[1]
    model_types: ClassVar = {
        f"{whole}_text": whole for whole in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
    }
    modules = ("model.visual.",)
    tensor_names: ClassVar = {f"model.visual.{key}": name for key, name in _TENSOR_NAMES.items()}
    marks: ClassVar = {
        "vision_start_token": "<|vision_start|>",
        "image_token": "<|image_pad|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    }
    needed_marks = ("vision_start_token", "image_token", "vision_end_token")
    sizes: ClassVar = {
        "depth": "block_count",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_heads": "attention.head_count",
        "patch_size": "patch_size",
    }
    usual_mean = usual_deviation = 0.5

    def read(self, file: GgufFile, keys: Metadata, text_config: Any) -> dict[str, Any]:
        found = super().read(file, keys, text_config)
        marked = keys.items(_DEEPSTACK, bool, found["depth"]) if _DEEPSTACK in keys else []
        layers = [layer for layer, is_marked in enumerate(marked) if is_marked]
        if len(layers) != (taken := getattr(text_config, "n_deepstack_layers", 0)):
            raise GgufError(f"it has {len(layers)} deepstack layers, but this model takes {taken}")
        return found | {
            "spatial_merge_size": keys.count("spatial_merge_size", 2, most=found["hidden_size"]),
            "num_position_embeddings": shape_of(file, _POSITIONS, 2)[0],
            "deepstack_visual_indexes": layers,
            "out_hidden_size": text_config.hidden_size,
        }

    def text_config(self, alone: Any) -> Any:
        """Qwen3-VL's runs alone as a Qwen3, which has one position for each token."""
        if (model_type := getattr(alone, "stands_for", None)) is None:
            return super().text_config(alone)
        if not hasattr(alone, "mrope_section"):
            raise GgufError("its language model does not state rope.dimension_sections")
        names = {field.name for field in fields(transformers.AutoConfig.for_model(model_type))}
        own = {name: getattr(alone, name) for name in names if hasattr(alone, name)}
        own |= {f"{role}_token_id": getattr(alone, f"{role}_token_id") for role in ("bos", "eos")}
        sections = {"mrope_section": alone.mrope_section, "mrope_interleaved": True}
        own["rope_parameters"] = alone.rope_parameters | sections
        return transformers.AutoConfig.for_model(model_type, **own)

    def describe(self, config: Any) -> dict[str, Any]:
        vision = config.vision_config
        self.require(vision, hidden_act="gelu_pytorch_tanh", in_channels=3)
        self.require(vision, temporal_patch_size=_FRAMES, spatial_merge_size=2)
        if (layers := _deepstack_layers(config)) != sorted(layers):
            raise ValueError(f"a {self.name} projector implies sorted deepstack_visual_indexes")
        self.require_rope(vision, 10_000)
        return super().describe(config) | {
            "image_size": math.isqrt(vision.num_position_embeddings) * vision.patch_size,
            "spatial_merge_size": vision.spatial_merge_size,
            "attention.layer_norm_epsilon": 1e-6,
            _DEEPSTACK: [layer in _deepstack_layers(config) for layer in range(vision.depth)],
        }

    def adjust(self, placement: Placement, config: Any) -> Placement:
        if placement.names[0].startswith("v.deepstack."):
            # The model counts its mergers, and a file names each by its layer.
            start, _, end = placement.names[0].removeprefix("v.deepstack.").partition(".")
            layer = _deepstack_layers(config)[int(start)]
            return replace(placement, names=(f"v.deepstack.{layer}.{end}",))
        if len(placement.shape) == 5:
            return _by_frame(placement)
        return replace(placement, is_packable=False) if _POSITIONS in placement.names else placement

    def make_processor(self, config: Any, keys: Metadata, **parts: Any) -> Any:
        merged = config.vision_config.spatial_merge_size
        settings = self.image_settings(keys) | {"merge_size": merged}
        token = (merged * config.vision_config.patch_size) ** 2
        size = {
            "shortest_edge": keys.count("image_min_pixels", _FEWEST_TOKENS * token),
            "longest_edge": keys.count("image_max_pixels", _MOST_TOKENS * token),
        }
        return assemble_processor(
            transformers.Qwen3VLProcessor,
            {"video_processor_type": "Qwen3VLVideoProcessor", **settings},
            image_processor=transformers.Qwen2VLImageProcessorPil(size=size, **settings),
            **parts,
        )


ROWS = (_Qwen(),)
