"""LFM2, in which most layers have a gated short convolution in place of attention."""

from functools import partial
from typing import Any

from ...._gguf import GgufError, GgufFile, Metadata
from ..architecture import Architecture
from ..recurrent import HybridDimensions, as_filter
from ..rope import Rope
from ..routing import SIGMOID, Scoring
from ..traits import (
    EXPERT_WIDTH,
    FEED_FORWARD,
    SQUARE_QUERY,
    WINDOW_KEY,
    Experts,
    Implied,
    Required,
    Trait,
    Unchecked,
    longest_side,
)
from ..weights import Placement

_TAPS, _DENSE = "shortconv.l_cache", "leading_dense_block_count"


class _Convolution(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        self.fit(file, keys, config)
        return {"conv_L_cache": keys.count(_TAPS, most=longest_side(file))}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if not keys.flag("attention.causal", True):
            raise GgufError(
                f"{keys.name('attention.causal')} is false, which centres the convolutions, and "
                "transformers' LFM2 has only causal ones"
            )
        if window := keys.count(WINDOW_KEY, 0, least=0):
            raise GgufError(
                f"{keys.name(WINDOW_KEY)} is {window}, but transformers' LFM2 has no sliding window"
            )
        return {}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_TAPS: config.conv_L_cache}


class _AdjustedFeedForward(Trait):
    """A config may give a width from which the model derives the true one, which a file states."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {**FEED_FORWARD.read(file, keys, config), "block_auto_adjust_ff_dim": False}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        width = config.intermediate_size
        multiplier, multiple = config.block_ffn_dim_multiplier, config.block_multiple_of
        if config.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if multiplier is not None:
                width = int(multiplier * width)
                width += -width % multiple
        return {FEED_FORWARD.key: width}


class _DenseLayers(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {"num_dense_layers": keys.count(_DENSE, 0, least=0)}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_DENSE: config.num_dense_layers}


def _adjust(placement: Placement, config: Any) -> Placement:
    return as_filter(placement) if placement.key.endswith("conv.conv.weight") else placement


_EITHER = (
    HybridDimensions("conv", "norm_eps"),
    _Convolution(),
    Implied(conv_bias=False),
    Required(is_causal=True),
    SQUARE_QUERY,
    Rope(),
)
_NAMES = {
    "lm_head": "output",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert": "exp_probs_b",
    "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps",
    "feed_forward.experts.down_proj": "ffn_down_exps",
}

_row = partial(Architecture, tensor_names=_NAMES, adjust=_adjust)
ROWS = (
    # `layer_types` says the same.
    _row("lfm2", "lfm2", (*_EITHER, _AdjustedFeedForward(), Unchecked("full_attn_idxs"))),
    _row(
        "lfm2moe",
        "lfm2_moe",
        (
            *_EITHER,
            FEED_FORWARD,
            _DenseLayers(),
            Experts("num_experts"),
            EXPERT_WIDTH,
            Scoring(SIGMOID),
            Implied(use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1.0),
        ),
    ),
)
