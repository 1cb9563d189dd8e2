"""Run Hugging Face models on packed GGML weights inside PyTorch."""

from ._backends import backend
from ._formats import FORMATS, Format, quantize
from ._nn import (
    LayerReport,
    QuantEmbedding,
    QuantizationReport,
    QuantLinear,
    QuantMoE,
    calibrate,
    quantize_model,
    read_imatrix,
)
from ._ops import dequantize

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Format",
    "LayerReport",
    "QuantEmbedding",
    "QuantLinear",
    "QuantMoE",
    "QuantizationReport",
    "backend",
    "calibrate",
    "dequantize",
    "quantize",
    "quantize_model",
    "read_imatrix",
]

# A pickle names a class by its module, and must not name a private one that may move.
for _class in (LayerReport, QuantEmbedding, QuantizationReport, QuantLinear, QuantMoE):
    _class.__module__ = __name__
