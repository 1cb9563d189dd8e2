"""Where each weight of a transformers model lies in a GGUF file."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..assembly import empty_packed_model
from .architectures import Architecture

TOKEN_TABLE, HEAD = "token_embd.weight", "output.weight"

_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": TOKEN_TABLE,
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": HEAD,
}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
_LAYER_KEY = re.compile(r"model\.layers\.(\d+)\.(.+?)(?:[._](weight|bias))?")


@dataclass(frozen=True)
class Placement:
    """One parameter, and the tensors that hold it: two for experts' gate and up, else one."""

    key: str
    names: tuple[str, ...]
    # In values, with K last.
    shape: tuple[int, ...]
    # Norms, biases and routers are not, and stay in float.
    is_packable: bool
    # In float, the model keeps it with K before the rows.
    is_transposed: bool = False
    is_interleaved: bool = False
    # Set if the file has the rows of each head in another order.
    permuted_heads: int = 0
    offset: float = 0.0

    @property
    def part_shape(self) -> tuple[int, ...]:
        if len(self.names) == 1:
            return self.shape
        return (self.shape[0], self.shape[1] // 2, *self.shape[2:])

    def parts(self, whole: Tensor) -> tuple[Tensor, ...]:
        """A view for each name."""
        if len(self.names) == 1:
            return (whole,)
        return (whole[:, 0::2], whole[:, 1::2]) if self.is_interleaved else whole.chunk(2, dim=1)

    def in_model_order(self, rows: Tensor) -> Tensor:
        return self._regroup(rows, (-1, 2))

    def in_file_order(self, rows: Tensor) -> Tensor:
        return self._regroup(rows, (2, -1))

    def _regroup(self, rows: Tensor, head: tuple[int, int]) -> Tensor:
        # Whole rows move, so this serves packed bytes too.
        if not self.permuted_heads:
            return rows
        by_head = torch.unflatten(rows, 0, (self.permuted_heads, *head))
        return by_head.transpose(1, 2).flatten(0, 2)


def _place(
    key: str, shape: tuple[int, ...], architecture: Architecture, config: Any, held: Container[str]
) -> Placement:
    offset = architecture.norm_offset if key.endswith("norm.weight") else 0.0
    if key in _OUTSIDE_LAYERS:
        return Placement(key, (_OUTSIDE_LAYERS[key],), shape, len(shape) > 1, offset=offset)
    found = _LAYER_KEY.fullmatch(key)
    if not found or found[2] not in _IN_A_LAYER:
        raise ValueError(f"a {architecture.name} GGUF has no place for {key}")
    layer, part, kind = found.groups("weight")
    stem = architecture.renames.get(part, _IN_A_LAYER[part])
    is_split = stem == "ffn_gate_up_exps" and (
        architecture.interleaves_experts or f"blk.{layer}.{stem}.{kind}" not in held
    )
    stems = ("ffn_gate_exps", "ffn_up_exps") if is_split else (stem,)
    is_transposed = architecture.interleaves_experts and len(shape) == 3
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    return Placement(
        key,
        tuple(f"blk.{layer}.{stem}.{kind}" for stem in stems),
        (shape[0], shape[2], shape[1]) if is_transposed else shape,
        is_packable=kind == "weight" and len(shape) > 1 and not stem.startswith("ffn_gate_inp"),
        is_transposed=is_transposed,
        is_interleaved=architecture.interleaves_experts,
        permuted_heads=heads.get(stem, 0) if architecture.permutes_heads else 0,
        offset=offset,
    )


def find_placements(
    architecture: Architecture, config: Any, held: Container[str] = ()
) -> list[Placement]:
    """One for each parameter, a tied head excepted. `held` names the tensors of a given file."""
    skeleton = empty_packed_model(config, {}, torch.float32)
    return [
        _place(key, tuple(parameter.shape), architecture, config, held)
        for key, parameter in skeleton.named_parameters()
    ]
