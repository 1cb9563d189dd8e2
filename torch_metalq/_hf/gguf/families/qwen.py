"""Qwen, dense and with experts."""

from ..architecture import Architecture
from ..rope import Rope
from ..traits import DECODER, NO_ATTENTION_BIAS, SQUARE_QUERY, Experts, HasTensor, Implied, Size
from ..vocabulary import DIGIT, Splitting, by_word

_QWEN2 = Splitting(("qwen2", "deepseek-r1-qwen"), (by_word(DIGIT),), composes_accents=True)
_EXPERTS_IN_EVERY_LAYER = (
    Experts("num_experts"),
    Size("moe_intermediate_size", "expert_feed_forward_length"),
    Implied(decoder_sparse_step=1, mlp_only_layers=[]),
)

ROWS = (
    Architecture("qwen2", "qwen2", (*DECODER, SQUARE_QUERY, Rope()), splittings=(_QWEN2,)),
    Architecture("qwen3", "qwen3", (*DECODER, NO_ATTENTION_BIAS, Rope())),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        (
            *DECODER,
            *_EXPERTS_IN_EVERY_LAYER,
            Size("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
            Implied(norm_topk_prob=False),
            HasTensor("qkv_bias", "blk.0.attn_q.bias"),
            SQUARE_QUERY,
            Rope(),
        ),
        tensor_names={
            "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
            "mlp.shared_expert.up_proj": "ffn_up_shexp",
            "mlp.shared_expert.down_proj": "ffn_down_shexp",
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        },
        needs_head=True,
    ),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        (
            *DECODER,
            NO_ATTENTION_BIAS,
            *_EXPERTS_IN_EVERY_LAYER,
            Implied(norm_topk_prob=True),
            Rope(),
        ),
    ),
)
