"""Layers that hold packed weights, and patching a model with them."""

from .embedding import QuantEmbedding
from .linear import QuantLinear
from .moe import QuantMoE
from .patch import quantize_model
from .report import LayerReport, QuantizationReport

__all__ = [
    "LayerReport",
    "QuantEmbedding",
    "QuantLinear",
    "QuantMoE",
    "QuantizationReport",
    "quantize_model",
]
