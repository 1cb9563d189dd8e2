"""The operators. Importing this registers them as `torch.ops.metalq`."""

from .cache import kv_append, kv_attention, kv_read
from .checks import (
    FLOAT_DTYPES,
    MOST_EXPERTS,
    check_activation,
    check_expert_count,
    check_expert_shapes,
    check_float_dtype,
    check_routing_weights,
)
from .fused import gated_linear, qkv_linear, residual_linear, rms_norm, rotary
from .library import dequantize, embedding, grouped_linear, linear, moe

__all__ = [
    "FLOAT_DTYPES",
    "MOST_EXPERTS",
    "check_activation",
    "check_expert_count",
    "check_expert_shapes",
    "check_float_dtype",
    "check_routing_weights",
    "dequantize",
    "embedding",
    "gated_linear",
    "grouped_linear",
    "kv_append",
    "kv_attention",
    "kv_read",
    "linear",
    "moe",
    "qkv_linear",
    "residual_linear",
    "rms_norm",
    "rotary",
]
