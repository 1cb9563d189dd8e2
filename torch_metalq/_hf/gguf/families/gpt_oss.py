"""gpt-oss."""

from dataclasses import replace
from typing import Any

from ..architecture import Architecture
from ..rope import Rope
from ..traits import Dimensions, Experts, Implied, PeriodicWindow, Size
from ..weights import Placement


def _interleave_experts(placement: Placement, config: Any) -> Placement:
    """In transformers they are `[experts, K, rows]`, with gate and up rows alternating."""
    if len(placement.shape) == 3:
        experts, width, rows = placement.shape
        placement = replace(placement, shape=(experts, rows, width), is_transposed=True)
    return replace(placement, is_interleaved=True)


ROWS = (
    Architecture(
        "gpt-oss",
        "gpt_oss",
        (
            Dimensions(),
            Experts("num_local_experts"),
            Size("intermediate_size", "expert_feed_forward_length"),
            Implied(attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0),
            PeriodicWindow(2, is_required=True),
            # It was trained without rounding, and its older files do not say so.
            Rope(yarn_truncates=False),
        ),
        adjust=_interleave_experts,
        needs_head=True,
    ),
)
