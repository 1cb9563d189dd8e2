"""The other ways in which llama.cpp lets a file hold a parameter: joined, parted or left out."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..._gguf import GgufError, GgufFile, quote
from .traits import head_size
from .weights import Placement, layer_of

_PROJECTION = re.compile(r"(blk\.\d+\.attn_)(q|k|v|qkv)(\.weight|\.bias)")
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight")


def check_experts_are_stacked(file: GgufFile) -> None:
    if name := next(filter(_ONE_EXPERT.fullmatch, file.tensors), None):
        raise GgufError(
            f"it has a tensor for each expert, such as {quote(name)}, an old layout of Mixtral "
            "files that llama.cpp no longer reads either; convert the model again, or use a newer "
            "file"
        )


def with_gate_and_up_apart(placement: Placement, held: Container[str] = ()) -> Placement:
    """Most files have a tensor for the experts' gates, and another for their up projections."""
    name = placement.names[0]
    if ".ffn_gate_up_exps." not in name or (name in held and not placement.is_interleaved):
        return placement
    return replace(placement, names=tuple(name.replace("gate_up", p) for p in ("gate", "up")))


def _with_projections_as_held(placement: Placement, config: Any, held: Container[str]) -> Placement:
    """Any layer's queries, keys and values may be one tensor or three, and so may their biases."""
    found = _PROJECTION.fullmatch(placement.names[0])
    if not found or found[0] in held:
        return placement
    start, own, end = found.groups()
    config = config.per_layer_config[layer_of(start)]
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    heights = tuple(count * head_size(config) for count in heads)
    if own == "qkv" and f"{start}q{end}" in held:
        return replace(placement, names=tuple(start + p + end for p in "qkv"), heights=heights)
    if (joined := f"{start}qkv{end}") in held:
        first = sum(heights[: "qkv".index(own)])
        return replace(placement, names=(joined,), within=(first, sum(heights)))
    return placement


def _with_expansion_whole(placement: Placement, held: Container[str]) -> Placement:
    """Older files have the matrix that expands a latent as the model does."""
    whole = placement.names[0].replace("_k_b.", "_kv_b.")
    is_held = placement.latent and whole in held
    return replace(placement, names=(whole,), latent=None) if is_held else placement


def as_held(placement: Placement, config: Any, held: Container[str] | None) -> Placement:
    """`held` names a given file's tensors, and is None for a file that is yet to be written."""
    if held is None:
        return placement if placement.is_written_whole else with_gate_and_up_apart(placement)
    placement = with_gate_and_up_apart(placement, held)
    other = placement.otherwise
    if other and placement.names[0] not in held and other.names[0] in held:
        return other
    placement = _with_expansion_whole(placement, held)
    placement = _with_projections_as_held(placement, config, held)
    is_left_out = placement.is_optional and placement.names[0] not in held
    return replace(placement, names=()) if is_left_out else placement
