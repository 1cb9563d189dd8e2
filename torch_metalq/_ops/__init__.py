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
from .waves import entry_dtype, grouped_wave, moe_combine, moe_wave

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
    "entry_dtype",
    "gated_linear",
    "grouped_linear",
    "grouped_wave",
    "kv_append",
    "kv_attention",
    "kv_read",
    "linear",
    "moe",
    "moe_combine",
    "moe_wave",
    "qkv_linear",
    "residual_linear",
    "rms_norm",
    "rotary",
]
