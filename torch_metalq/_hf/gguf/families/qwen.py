"""Qwen, dense and with experts."""

from ..architecture import Architecture
from ..rope import Rope
from ..splitting import DIGIT, Splitting, by_word
from ..traits import DECODER, NO_ATTENTION_BIAS, SQUARE_QUERY, Experts, HasTensor, Implied, Size

_SPLITTING = Splitting(("qwen2", "deepseek-r1-qwen"), (by_word(DIGIT),), composes_accents=True)
_QWEN3 = (*DECODER, NO_ATTENTION_BIAS)
_EXPERTS = (
    Experts("num_experts"),
    Size("moe_intermediate_size", "expert_feed_forward_length"),
    Implied(decoder_sparse_step=1, mlp_only_layers=[]),
)

ROWS = (
    Architecture("qwen2", "qwen2", (*DECODER, SQUARE_QUERY, Rope()), splittings=(_SPLITTING,)),
    Architecture("qwen3", "qwen3", (*_QWEN3, Rope())),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        (
            *DECODER,
            *_EXPERTS,
            Size("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
            Implied(norm_topk_prob=False),
            HasTensor("qkv_bias", "blk.0.attn_q.bias"),
            SQUARE_QUERY,
            Rope(),
        ),
        needs_head=True,
    ),
    Architecture(
        "qwen3moe", "qwen3_moe", (*_QWEN3, *_EXPERTS, Implied(norm_topk_prob=True), Rope())
    ),
)
