"""Qwen, dense and with experts."""

from ..architecture import Architecture
from ..rope import Rope
from ..splitting import DIGIT, Splitting, by_word
from ..traits import (
    DECODER,
    EXPERT_WIDTH,
    QKV,
    QKV_BIAS_ON_LOADING,
    SHARED_EXPERT_WIDTH,
    SILU,
    SQUARE_QUERY,
    Biases,
    Dimensions,
    Experts,
    Implied,
    UnusedFeedForward,
)

_SPLITTING = Splitting(
    ("qwen2", "deepseek-r1-qwen"),
    (by_word(DIGIT),),
    composes_accents=True,
    synonyms=("kormo", "f2llmv2", "domyn-edge", "megrez", "stablelm2", "hunyuan", "solar-open"),
)
# As in llama.cpp's own cases, accents are composed only if the file says so.
_SPLITTING_WITH_MARKS = Splitting(("qwen35",), (by_word(DIGIT, r"\p{L}\p{M}"),))
SPARSE = (
    Dimensions(),
    UnusedFeedForward(),
    SILU,
    Experts("num_experts"),
    EXPERT_WIDTH,
    Implied(decoder_sparse_step=1, mlp_only_layers=[]),
)

ROWS = (
    Architecture("qwen2", "qwen2", (*DECODER, SQUARE_QUERY, Rope()), splittings=(_SPLITTING,)),
    Architecture(
        "qwen3",
        "qwen3",
        (*DECODER, *QKV_BIAS_ON_LOADING, Rope()),
        splittings=(_SPLITTING_WITH_MARKS,),
    ),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        (
            *SPARSE,
            SHARED_EXPERT_WIDTH,
            Implied(norm_topk_prob=False),
            Biases("qkv_bias", QKV),
            SQUARE_QUERY,
            Rope(),
        ),
        needs_head=True,
    ),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        (*SPARSE, *QKV_BIAS_ON_LOADING, Implied(norm_topk_prob=True), Rope()),
    ),
)
