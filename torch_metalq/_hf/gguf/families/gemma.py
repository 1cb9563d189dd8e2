"""Gemma's text models."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import ATTENTION_KEY, LOCAL_BASE_KEY, OneRope, Rope, fixed_scaling
from ..traits import (
    FEED_FORWARD,
    QKV_BIAS_ON_LOADING,
    Dimensions,
    Implied,
    PeriodicWindow,
    Required,
    Trait,
)
from ..weights import PLUS_ONE, Placement

_CAP = "final_logit_softcapping"
_USUAL_CAPS = {"attn_logit_softcapping": 50.0, _CAP: 30.0}


class _TwoRopes(Rope):
    """The sliding layers have a base of their own, and of the scaling only its stated magnitude."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        full = super().read(file, keys, config)["rope_parameters"]
        local = {"rope_type": "default", "rope_theta": keys.number(LOCAL_BASE_KEY, 10_000.0)}
        if (attention := keys.number(ATTENTION_KEY, 1.0)) != 1:
            ones = torch.ones(config.head_dim // 2, device="cpu")
            local |= fixed_scaling(ones, config.max_position_embeddings, attention)
        return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}

    def parameters(self, config: Any) -> Any:
        return config.rope_parameters["full_attention"]

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        local = config.rope_parameters["sliding_attention"]
        if local["rope_type"] != "default":
            raise ValueError(
                f"a {architecture} GGUF cannot state rope scaling for its sliding layers"
            )
        full = super().describe(config, architecture)
        if not math.isclose(full.get(ATTENTION_KEY, 1), 1, rel_tol=1e-6):
            raise ValueError(
                f"a {architecture} GGUF cannot state an attention_factor or mscale for its full "
                "layers alone"
            )
        return {LOCAL_BASE_KEY: float(local["rope_theta"]), **full}


class CappedLogits(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {_CAP: keys.number(_CAP)} if keys.peek(_CAP) else {}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_CAP: float(cap)} if (cap := config.final_logit_softcapping) else {}


class _CappedScoresAndLogits(Trait):
    """llama.cpp always caps both."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {name: keys.number(name, usual) for name, usual in _USUAL_CAPS.items()}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        for name in _USUAL_CAPS:
            if not getattr(config, name):
                raise ValueError(f"a {architecture} GGUF cannot state {name}=None")
        return {name: float(getattr(config, name)) for name in _USUAL_CAPS}


def _with_eager_attention(config: Any) -> Any:
    """transformers' default attention leaves the scores uncapped."""
    text = config.get_text_config()
    eager = type(text)(**text.to_dict() | {"attn_implementation": "eager"})
    # As an attribute, it is saved with a folder.
    eager.attn_implementation = "eager"
    return eager


def _query_scalar(depth_of_27b: int, config: Any) -> Any:
    """The 27B model, known by its depth, differs from the other sizes."""
    is_27b = config.num_hidden_layers == depth_of_27b
    return config.hidden_size // config.num_attention_heads if is_27b else config.head_dim


def _add_one_to_norms(placement: Placement, config: Any) -> Placement:
    return replace(placement, transform=PLUS_ONE) if "norm." in placement.key else placement


ROWS = (
    Architecture(
        "gemma2",
        "gemma2",
        (
            Dimensions(),
            FEED_FORWARD,
            *QKV_BIAS_ON_LOADING,
            Implied(
                hidden_activation="gelu_pytorch_tanh",
                query_pre_attn_scalar=partial(_query_scalar, 46),
            ),
            Required(tie_word_embeddings=True, use_bidirectional_attention=None),
            PeriodicWindow(2, usual_window=4096),
            OneRope(),
            _CappedScoresAndLogits(),
        ),
        as_built=_with_eager_attention,
        adjust=_add_one_to_norms,
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        (
            Dimensions(),
            FEED_FORWARD,
            *QKV_BIAS_ON_LOADING,
            Implied(
                hidden_activation="gelu_pytorch_tanh",
                attn_logit_softcapping=None,
                use_bidirectional_attention=False,
                query_pre_attn_scalar=partial(_query_scalar, 62),
            ),
            PeriodicWindow(6),
            _TwoRopes(),
            CappedLogits(),
        ),
        adjust=_add_one_to_norms,
    ),
)
