"""OLMo."""

from ..architecture import Architecture
from ..rope import Rope
from ..traits import QKV_BIAS_ON_LOADING, SPARSE_DECODER, SQUARE_QUERY, Experts, Implied, Required

ROWS = (
    Architecture(
        "olmoe",
        "olmoe",
        (
            *SPARSE_DECODER,
            Experts("num_experts"),
            *QKV_BIAS_ON_LOADING,
            Implied(norm_topk_prob=False, clip_qkv=None),
            SQUARE_QUERY,
            Required(num_key_value_heads=lambda config: config.num_attention_heads),
            Rope(),
        ),
        needs_head=True,
    ),
)
