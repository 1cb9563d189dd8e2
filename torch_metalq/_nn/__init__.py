"""Layers that hold packed weights, and patching a model with them."""

from .calibration import calibrate
from .embedding import QuantEmbedding
from .imatrix import read_imatrix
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
    "calibrate",
    "quantize_model",
    "read_imatrix",
]
