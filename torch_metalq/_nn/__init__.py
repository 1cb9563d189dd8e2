"""Layers that hold packed weights, and patching a model with them."""

from .embedding import QuantEmbedding
from .linear import QuantLinear
from .patch import quantize_model
from .report import LayerReport, QuantizationReport

__all__ = ["LayerReport", "QuantEmbedding", "QuantLinear", "QuantizationReport", "quantize_model"]
