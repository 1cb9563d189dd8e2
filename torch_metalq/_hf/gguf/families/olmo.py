"""OLMo."""

from functools import partial
from typing import Any

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import LOCAL_BASE_KEY, Rope
from ..traits import (
    DECODER,
    QKV_BIAS_ON_LOADING,
    SPARSE_DECODER,
    SQUARE_QUERY,
    WINDOW_KEY,
    Experts,
    Implied,
    PeriodicWindow,
    Required,
)


class _UnscaledSlidingRope(Rope):
    """llama.cpp gives the sliding layers the others' base, whatever the file states."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        full = super().read(file, keys, config)["rope_parameters"]
        base = keys.number(LOCAL_BASE_KEY, full["rope_theta"])
        local = {"rope_type": "default", "rope_theta": base}
        return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}

    def parameters(self, config: Any) -> Any:
        return config.rope_parameters["full_attention"]

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        keys = super().describe(config, architecture)
        local = config.rope_parameters["sliding_attention"]
        if (local["rope_type"], local["rope_theta"]) != ("default", keys["rope.freq_base"]):
            raise ValueError(
                f"a {architecture} GGUF implies that its sliding layers have the full ones' "
                "rope_theta, and no scaling"
            )
        return keys | {LOCAL_BASE_KEY: keys["rope.freq_base"]}


_DENSE = (*DECODER, *QKV_BIAS_ON_LOADING, SQUARE_QUERY)
_dense_row = partial(Architecture, "olmo2", needs_head=True)
ROWS = (
    _dense_row("olmo2", (*_DENSE, Rope())),
    _dense_row(
        "olmo3",
        (*_DENSE, PeriodicWindow(4, is_listed=True), _UnscaledSlidingRope()),
        lambda file: bool(file.metadata.get(f"olmo2.{WINDOW_KEY}")),
    ),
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
