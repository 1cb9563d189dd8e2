"""Llama, Mistral and Mixtral, which share one name in GGUF."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._gguf import GgufFile
from ..architecture import Architecture
from ..rope import Rope
from ..splitting import THREE_DIGITS, Splitting, by_word
from ..traits import ATTENTION_BIAS, DECODER, SPARSE_DECODER, WINDOW_KEY, Biases, Experts, Window
from ..weights import Placement, Transform

ROPE = Rope(scalings=("linear", "yarn", "llama3", "longrope"))
MLP_BIAS = Biases("mlp_bias", ("ffn_gate", "ffn_up", "ffn_down"))
_LLAMA3 = Splitting(
    ("llama-bpe", "llama3", "llama-v3", "falcon3"),
    (by_word(THREE_DIGITS),),
    ignores_merges=True,
    adds_bos=True,
    synonyms=("falcon-h1", "midm-2.0", "lfm2"),
)


def permute_heads(placement: Placement, config: Any) -> Placement:
    """llama.cpp rotates neighbouring values of a head, where transformers pairs its two halves."""
    counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    if (heads := counts.get(placement.key.split(".")[-2])) is None:
        return placement

    def regroup(rows: Tensor, *head: int) -> Tensor:
        return torch.unflatten(rows, 0, (heads, *head)).transpose(1, 2).flatten(0, 2)

    transform = Transform(lambda rows: regroup(rows, -1, 2), lambda rows: regroup(rows, 2, -1))
    return replace(placement, transform=transform)


def _has_experts(file: GgufFile) -> bool:
    return any(name.endswith("_exps.weight") for name in file.tensors)


def _has_window(file: GgufFile) -> bool:
    return bool(file.metadata.get(f"llama.{WINDOW_KEY}"))


_row = partial(Architecture, "llama", adjust=permute_heads)
ROWS = (
    _row("llama", (*DECODER, ATTENTION_BIAS, MLP_BIAS, ROPE), splittings=(_LLAMA3,)),
    _row("mixtral", (*SPARSE_DECODER, Experts("num_local_experts"), Window(), ROPE), _has_experts),
    _row("mistral", (*DECODER, Window(), ROPE), _has_window),
)
