"""MLX: `weight` in words with K last, with `scales` and `biases`; and how its models differ."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._formats.repacking import (
    FloatRows,
    Fp4Rows,
    IntegerRows,
    Rows,
    fp4_format,
    integer_format,
    plain_format,
    power_of_two,
)
from ..contents import read_headers
from .layout import Layout, Settings, Stored, stated
from .tensors import FLOATS

# A converter may change a tensor's values and keep its name and shape. So only the families are
# read whose logits have been compared with MLX's own. Its glm rotates whole heads and its jamba
# normalises the chosen experts' weights, so neither agrees with transformers even in float.
_FAMILIES = """afmoe apertus cohere cohere2 deepseek_v3 deepseek_v32 dots1 ernie4_5 exaone4
    falcon_mamba gemma gemma2 gemma3 gemma4 gemma4_unified glm4 glm4_moe glm4_moe_lite gpt_oss
    granite granitemoe granitemoehybrid helium hunyuan_v1_dense lfm2 lfm2_moe llama llama4 mamba
    mamba2 minimax_m2 ministral3 mistral mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi phi3
    phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next
    qwen3_vl qwen3_vl_moe seed_oss smollm3 stablelm starcoder2"""
# By mode, the bits and the sizes of a group that it can have.
_MODES = {
    "affine": ((2, 3, 4, 5, 6, 8), (32, 64, 128)),
    "mxfp4": ((4,), (32,)),
    "nvfp4": ((4,), (16,)),
    "mxfp8": ((8,), (32,)),
}
# An NVFP4 matrix's largest value is its global scale, with the largest scale and code.
_NVFP4_LARGEST = 448 * 6
_RENAMINGS = {
    "lfm2_moe": {
        r"(?<=\.feed_forward\.)gate_proj": "w1",
        r"(?<=\.feed_forward\.)down_proj": "w2",
        r"(?<=\.feed_forward\.)up_proj": "w3",
    },
    "granitemoehybrid": {
        r"\.mlp\.down_proj": ".shared_mlp.output_linear",
        r"\.mlp\.(?=gate_proj|up_proj)": ".shared_mlp.input_linear.",
    },
}
_STACKED = re.compile(r"(\.experts)?\.switch_(mlp|glu)\.")
_ZERO_CENTRED = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_NORM_PLUS_ONE = re.compile(r"(input_layer|post_attention_layer|model\.|\.q_|\.k_)norm\.weight$")
# The two parts of the matrix that expands a latent.
_KEYS, _VALUES = ".embed_q.weight", ".unembed_out.weight"


def _family(config: Any) -> str:
    return str(config.get_text_config().model_type).removesuffix("_text")


def refuse_mlx_floats(model: Any, files: Sequence[Path]) -> None:
    """transformers would first fill all the experts with random floats, which may not fit."""
    stacked = (each.name for each in read_headers(files) if _STACKED.search(each.name))
    if (name := next(stacked, None)) and not any(map(_STACKED.search, model.state_dict())):
        raise ValueError(
            f"{files[0].parent} is in float, and has MLX's own names, such as {name}; give the "
            "model that it was converted from, or one that MLX has quantised"
        )


class Mlx(Layout):
    title = "MLX"

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        for mode in stated(settings, "mode"):
            if mode not in list(_MODES):
                return f"the {mode} mode"
        if settings.get("bits") not in _MODES["affine"][0]:
            return f"{settings.get('bits')} bits"
        if _family(config) not in _FAMILIES.split():
            return f"MLX's own version of the {_family(config)} architecture"
        return None

    def float_name(self, name: str) -> str | None:
        is_packed = name.endswith(".weight") and self.tensors.headers[name].type == "U32"
        return name if is_packed else None

    def key(self, name: str) -> str:
        for pattern, usual in _RENAMINGS.get(_family(self.config), {}).items():
            name = re.sub(pattern, usual, name)
        return _STACKED.sub(".experts.", name).replace(_KEYS, ".kv_b_proj.weight")

    def _check_sizes(self, name: str, mode: str, bits: float, group: float) -> None:
        """As in mlx-lm, shapes decide for a layer that config.json does not name."""
        own = self.settings.get(name.removesuffix(".weight"))
        own = own if isinstance(own, dict) else {}
        is_stated = (own.get("bits", bits), own.get("group_size", group)) == (bits, group)
        if not (bits in _MODES[mode][0] and group in _MODES[mode][1] and is_stated):
            raise ValueError(
                f"{name} and its scales would have {bits:.3g} bits in groups of {group:.4g} for "
                "this model, which is not what config.json states"
            )

    def quantized(self, name: str, width: int) -> Stored:
        tensors, start = self.tensors, name.removesuffix("weight")
        scales, offsets, largest = start + "scales", start + "biases", start + "global_scale"
        dimensions = max(2, len(tensors.headers[name].shape))
        *rows, words = tensors.claim(name, ("U32",), [None] * dimensions).shape
        header = tensors.claim(scales, (*FLOATS, "U8"), (*rows, None))
        bits, group = 32 * words // width, width // header.shape[-1]
        mode = "mxfp8" if bits == 8 else "nvfp4" if group == 16 else "mxfp4"
        mode = mode if header.type == "U8" else "affine"
        self._check_sizes(name, mode, 32 * words / width, width / header.shape[-1])
        if mode == "affine":
            tensors.claim(offsets, FLOATS, header.shape)
            format = integer_format(bits, width, group, has_offsets=True)
        else:
            format = plain_format(width) if mode == "mxfp8" else fp4_format(width, group)
        if mode == "nvfp4" and largest in tensors:
            tensors.claim(largest, FLOATS, rows[:-1])

        def read() -> Rows:
            codes, steps = tensors.rows(name), tensors.rows(scales)
            if mode == "affine":
                return IntegerRows(codes, bits, width, group, steps, None, tensors.rows(offsets))
            if mode == "mxfp8":
                return FloatRows(codes.view(torch.float8_e4m3fn), power_of_two(steps), group)
            factors = torch.ones(rows)
            if largest in tensors:
                factors *= tensors.read(largest)[..., None] / _NVFP4_LARGEST
            return Fp4Rows(codes, steps, factors.view(-1, 1) if mode == "nvfp4" else None)

        return Stored(name, (*rows, width), format, read)

    def _latent(self, name: str, width: int, module: nn.Module) -> Stored:
        """Each head's keys are stored transposed, so their groups run the wrong way."""
        sizes, other = self.config.get_text_config(), name.replace(_KEYS, _VALUES)
        heads, key_size = sizes.num_attention_heads, sizes.qk_nope_head_dim
        self.tensors.claim(name, (*FLOATS, "U32"), (heads, width, None))
        self.tensors.claim(other, (*FLOATS, "U32"), (heads, sizes.v_head_dim, None))
        keys, values = super().open(name, key_size, module), super().open(other, width, module)
        for part, needed in ((keys, key_size), (values, width)):
            if part.shape[-1] != needed:
                raise ValueError(f"{part.name} has rows of {part.shape[-1]}, not of {needed}")

        def read() -> Rows:
            return FloatRows(torch.cat([keys.values().mT, values.values()], dim=1).flatten(0, 1))

        is_quantized = self.float_name(name) or self.float_name(other)
        shape = (heads * (key_size + sizes.v_head_dim), width)
        return Stored(name, shape, plain_format(width) if is_quantized else keys.format, read)

    def open(self, name: str, width: int, module: nn.Module) -> Stored:
        if name.endswith(_KEYS):
            return self._latent(name, width, module)
        stored = super().open(name, width, module)
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and len(stored.shape) > 2:
            return stored.changed(lambda weight: weight.movedim(-1, 1), None)
        if name.endswith((".alpha_p", ".alpha_n")):
            return stored.changed(torch.atleast_1d, None)
        if _family(self.config) in _ZERO_CENTRED and _NORM_PLUS_ONE.search(name):
            return stored.changed(lambda weight: weight - 1, None)
        return replace(stored, has_k_last=True)
