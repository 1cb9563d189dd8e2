"""Qwen3-VL's text model. A text's three positions are equal, so there it is a Qwen3."""

import dataclasses
from functools import partial
from typing import Any

from transformers import AutoConfig

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import Rope, Sections
from ..traits import DECODER, QKV_BIAS_ON_LOADING, Implied, Trait
from .qwen import SPARSE

_DEEPSTACK = "n_deepstack_layers"
_USUAL_SECTIONS = [24, 20, 20]


class _Deepstack(Trait):
    """How many layers take further features of an image. llama.cpp matches it to a projector."""

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {_DEEPSTACK: keys.count(_DEEPSTACK, 0, least=0)}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_DEEPSTACK: getattr(config, _DEEPSTACK, 0)}


def _as_plain(model_type: str, whole: Any, **implied: Any) -> Any:
    text = whole.get_text_config()
    if text.model_type == model_type:
        return text
    names = {field.name for field in dataclasses.fields(AutoConfig.for_model(model_type))}
    own = {name: getattr(text, name) for name in (*names, "head_dim") if hasattr(text, name)}
    rope, vision = text.rope_parameters, getattr(whole, "vision_config", None)
    own |= {
        "rope_parameters": {k: v for k, v in rope.items() if not k.startswith("mrope_")},
        "mrope_section": getattr(text, "mrope_section", rope.get("mrope_section", _USUAL_SECTIONS)),
        _DEEPSTACK: len(vision.deepstack_visual_indexes)
        if vision
        else getattr(text, _DEEPSTACK, 0),
        "stands_for": text.model_type,
    }
    return AutoConfig.for_model(model_type, **own | implied)


_SHARED = (*QKV_BIAS_ON_LOADING, Rope(), Sections(), _Deepstack())
ROWS = (
    Architecture(
        "qwen3vl", "qwen3_vl_text", (*DECODER, *_SHARED), as_built=partial(_as_plain, "qwen3")
    ),
    Architecture(
        "qwen3vlmoe",
        "qwen3_vl_moe_text",
        (*SPARSE, *_SHARED, Implied(norm_topk_prob=True)),
        as_built=partial(_as_plain, "qwen3_moe", norm_topk_prob=True),
    ),
)
