"""GLM-4, dense and with experts. The one with latent attention is among DeepSeek's rows."""

from dataclasses import replace
from typing import Any

import torch

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import Rope, Sections
from ..routing import SIGMOID, GroupedExperts, LeadingDenseLayers, Scoring
from ..splitting import THREE_DIGITS, Splitting, by_word
from ..traits import DECODER, QKV, Biases, Unchecked
from ..weights import Placement, Transform

_SPLITTING = Splitting((), (by_word(THREE_DIGITS),), ignores_merges=True, synonyms=("glm4", "glm5"))


class _HeadNorms(Unchecked):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {self.attribute: "blk.0.attn_q_norm.weight" in file.tensors}


def _pair_neighbours(placement: Placement, config: Any) -> Placement:
    """With sections, llama.cpp pairs the halves of a head's rotated part, and not neighbours."""
    has_sections = min(getattr(config, "mrope_section", (0,))[:2]) > 0
    if not has_sections or placement.key.split(".")[-2] not in ("q_proj", "k_proj"):
        return placement
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    rows = torch.arange(placement.shape[0], device="cpu").view(-1, config.head_dim)
    parts = (rows[:, 0:rotated:2], rows[:, 1:rotated:2], rows[:, rotated:])
    order = torch.cat(parts, dim=1).flatten()
    transform = Transform(lambda held: held[order.argsort()], lambda own: own[order])
    return replace(placement, transform=transform)


_SHARED = (*DECODER, Biases("attention_bias", QKV), Rope(may_be_partial=True), Sections())
ROWS = (
    Architecture("glm4", "glm4", _SHARED, adjust=_pair_neighbours, splittings=(_SPLITTING,)),
    Architecture(
        "glm4moe",
        "glm4_moe",
        (
            *_SHARED,
            _HeadNorms("use_qk_norm"),
            LeadingDenseLayers(),
            GroupedExperts(),
            Scoring(SIGMOID),
            Unchecked("num_mtp_layers"),
        ),
    ),
)
