"""Packing a whole model: which matrices, in which formats, and with what importance."""

from .calibration import calibrate
from .imatrix import read_imatrix
from .patch import quantize_model
from .plan import LayerReport, QuantizationReport

__all__ = ["LayerReport", "QuantizationReport", "calibrate", "quantize_model", "read_imatrix"]
