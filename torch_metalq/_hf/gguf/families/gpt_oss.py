"""gpt-oss."""

from dataclasses import replace
from typing import Any

from ..architecture import Architecture
from ..rope import OneRope
from ..traits import (
    EXPERT_WIDTH,
    Dimensions,
    Experts,
    Implied,
    PeriodicWindow,
    Unchecked,
)
from ..weights import Placement


def _interleave_experts(placement: Placement, config: Any) -> Placement:
    """In transformers they are `[experts, K, rows]`, with gate and up rows alternating."""
    if len(placement.shape) == 3:
        experts, width, rows = placement.shape
        placement = replace(placement, shape=(experts, rows, width), is_transposed=True)
    is_optional = placement.is_optional and "o_proj" not in placement.key
    return replace(placement, is_interleaved=True, is_optional=is_optional)


ROWS = (
    Architecture(
        "gpt-oss",
        "gpt_oss",
        (
            Dimensions(),
            Experts("num_local_experts"),
            replace(EXPERT_WIDTH, attribute="intermediate_size"),
            Implied(attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0),
            # Its code in transformers does not read this.
            Unchecked("hidden_act"),
            PeriodicWindow(2, usual_window=None),
            # It was trained without rounding, and its older files do not say so.
            OneRope(yarn_truncates=False),
        ),
        adjust=_interleave_experts,
        needs_head=True,
    ),
)
