"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._gguf import GgufError, GgufFile, Metadata
from ...._nn.tiling import Tiling
from ..architecture import Architecture
from ..recurrent import as_decay, as_filter, divided
from ..rope import SECTIONS_KEY, Rope
from ..traits import (
    DECODER,
    EXPERT_WIDTH,
    QKV_BIAS_ON_LOADING,
    SHARED_EXPERT_WIDTH,
    SILU,
    Dimensions,
    Experts,
    Implied,
    Trait,
    UnusedFeedForward,
    longest_side,
    periodic,
)
from ..weights import PLUS_ONE, Placement, Transform, layer_of

_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_USUAL_INTERVAL = 4
_USUAL_SECTIONS = (11, 11, 10)
_SIZES = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


class _LayerKinds(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        layers = config.num_hidden_layers
        recurs = periodic(layers, keys.count(_INTERVAL, _USUAL_INTERVAL))
        if isinstance(listed := keys.peek(_RECURRENT), list):
            kind = int if int in map(type, listed) else bool
            by_block = keys.items(_RECURRENT, kind, keys.count("block_count"))
            recurs = list(map(bool, by_block[:layers]))
        elif listed is not None:
            recurs = [keys.flag(_RECURRENT, False)] * layers
        return {"layer_types": ["linear_attention" if r else "full_attention" for r in recurs]}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        recurs = [kind == "linear_attention" for kind in config.layer_types]
        # Older releases of llama.cpp read only the interval.
        intervals = (_USUAL_INTERVAL, *range(1, len(recurs) + 2))
        fitting = (n for n in intervals if recurs == periodic(len(recurs), n))
        return {_RECURRENT: recurs, _INTERVAL: next(fitting, _USUAL_INTERVAL)}


class _DeltaNet(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        longest = longest_side(file)
        sizes = {name: keys.count(key, most=longest) for name, key in _SIZES.items()}
        divided(keys, "ssm.time_step_rank", "ssm.group_count", longest)
        size = divided(keys, "ssm.inner_size", "ssm.time_step_rank", longest)
        return {**sizes, "linear_value_head_dim": size}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if (size := config.linear_value_head_dim) != config.linear_key_head_dim:
            raise ValueError(
                f"a {architecture} GGUF implies linear_value_head_dim="
                f"{config.linear_key_head_dim}, as for the keys, but this model has {size}"
            )
        keys = {key: getattr(config, name) for name, key in _SIZES.items()}
        return {**keys, "ssm.inner_size": size * config.linear_num_value_heads}


def _sections_agree(sections: list[int], pairs: int) -> bool:
    """Whether llama.cpp turns each pair by the position that transformers does.

    The three kinds of position take turns. Once a kind has had its share, transformers gives its
    turns to the first kind, and llama.cpp to a fourth, which is zero in a text.
    """
    shares_suffice = all(pair // 3 < sections[pair % 3] for pair in range(pairs))
    return min(sections) >= 0 and shares_suffice


class _SectionedRope(Rope):
    """An image's tokens have three positions, which share out each head's frequencies."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        rope = super().read(file, keys, config)["rope_parameters"]
        sections = keys.items(SECTIONS_KEY, int, 4)
        pairs = int(config.head_dim * rope["partial_rotary_factor"]) // 2
        if not _sections_agree(sections, pairs):
            raise GgufError(
                f"{keys.name(SECTIONS_KEY)} is {sections}, with which llama.cpp rotates some of a "
                f"head's {pairs} pairs otherwise than transformers can"
            )
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
        return {"rope_parameters": rope}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        keys = super().describe(config, architecture)
        sections = [*config.rope_parameters.get("mrope_section", _USUAL_SECTIONS)[:3], 0]
        pairs = keys["rope.dimension_count"] // 2
        if not _sections_agree(sections, pairs):
            raise ValueError(f"a {architecture} GGUF cannot state mrope_section={sections[:3]}")
        if sum(sections) > config.head_dim:
            # llama.cpp would abort, so each share is cut to the turns that it gets.
            sections[:3] = (len(range(kind, pairs, 3)) for kind in range(3))
        return {**keys, SECTIONS_KEY: sections}


def _net_sizes(config: Any) -> tuple[int, int]:
    """The rows for the queries and keys together, and those for the values."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return 2 * keys, config.linear_num_value_heads * config.linear_value_head_dim


def _or_joined(placement: Placement, stem: str, heights: dict[str, int]) -> Placement:
    """The converter may put the tensors that `heights` names into one, in that order."""
    start, _, end = placement.names[0].rpartition(".")
    if (own := start.rpartition(".")[2]) not in heights:
        return placement
    first = sum(list(heights.values())[: list(heights).index(own)])
    name = f"blk.{layer_of(start)}.{stem}.{end}"
    joined = replace(placement, names=(name,), within=(first, sum(heights.values())))
    return replace(placement, otherwise=joined)


def _adjust_either(placement: Placement, config: Any) -> Placement:
    key = placement.key
    if key.endswith("norm.weight") and ".linear_attn." not in key:
        return replace(placement, transform=PLUS_ONE)
    if key.endswith("conv1d.weight"):
        return as_filter(placement)
    if key.endswith("A_log"):
        return as_decay(placement)
    # Each head's queries are followed by as many gates.
    queries, shared = 2 * config.num_attention_heads, config.num_key_value_heads
    heads = {"attn_q": queries, "attn_k": shared, "attn_v": shared}
    return _or_joined(placement, "attn_qkv", {n: c * config.head_dim for n, c in heads.items()})


def _with_tiled_rows(placement: Placement, tiling: Tiling, first: int) -> Placement:
    """From the row `first` on, they belong to the value heads."""
    before = placement.transform or Transform(lambda rows: rows, lambda rows: rows)

    def to_model(rows: Tensor) -> Tensor:
        return before.to_model(torch.cat([rows[:first], tiling.untile(rows[first:], 0)]))

    def to_file(rows: Tensor) -> Tensor:
        return before.to_file(torch.cat([rows[:first], tiling.tile(rows[first:], 0)]))

    return replace(placement, transform=Transform(to_model, to_file))


def _tile_value_heads(placement: Placement, config: Any) -> Placement:
    """In the model, a key head's value heads are neighbours. In a file the key heads take turns."""
    placement = _adjust_either(placement, config)
    if not (part := placement.key.partition(".linear_attn.")[2].removesuffix(".weight")):
        return placement
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = _net_sizes(config)
    if groups not in (1, heads):
        tiling = Tiling(groups, heads // groups)
        if part == "out_proj":
            return replace(placement, tiling=tiling)
        if part != "norm":
            first = keys if part in ("in_proj_qkv", "conv1d") else 0
            placement = _with_tiled_rows(placement, tiling, first)
    placement = _or_joined(placement, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    return _or_joined(placement, "attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})


def _part_projections(placement: Placement, config: Any) -> Placement:
    """The model holds queries, keys, values and gates for one key head after another.

    So did the first files. Later ones sort the rows by kind, and keep the gates apart.
    """
    if not placement.key.endswith("in_proj_qkvz.weight"):
        return _adjust_either(placement, config)
    keys, values = _net_sizes(config)
    order = torch.arange(placement.shape[0], device="cpu").view(config.linear_num_key_heads, -1)
    widths = [rows // len(order) for rows in (keys // 2, keys // 2, values, values)]
    by_kind = torch.cat([kind.flatten() for kind in torch.split(order, widths, dim=1)])
    return replace(
        placement,
        names=tuple(placement.names[0].replace("ssm_in", n) for n in ("attn_qkv", "attn_gate")),
        heights=(keys + values, values),
        transform=Transform(lambda rows: rows[by_kind.argsort()], lambda rows: rows[by_kind]),
        otherwise=placement,
    )


_EITHER = (*QKV_BIAS_ON_LOADING, _LayerKinds(), _DeltaNet())
_SPARSE = (
    Dimensions(),
    SILU,
    Experts("num_experts"),
    EXPERT_WIDTH,
    SHARED_EXPERT_WIDTH,
    *_EITHER,
)
_SECTIONED_ROPE = _SectionedRope(may_be_partial=True)
_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.in_proj_qkvz": "ssm_in",
}

_row = partial(Architecture, tensor_names=_NAMES, adjust=_tile_value_heads)
ROWS = (
    _row("qwen35", "qwen3_5_text", (*DECODER, *_EITHER, _SECTIONED_ROPE)),
    _row("qwen35moe", "qwen3_5_moe_text", (*_SPARSE, _SECTIONED_ROPE)),
    _row(
        "qwen3next",
        "qwen3_next",
        (
            *_SPARSE,
            UnusedFeedForward(),
            Implied(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]),
            Rope(may_be_partial=True),
        ),
        adjust=_part_projections,
    ),
)
