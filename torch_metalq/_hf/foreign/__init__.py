"""Checkpoints that other libraries quantized, repacked a tensor at a time as they load."""

from .methods import as_stored, config_to_load, fetch_weights, is_foreign
from .mlx import refuse_mlx_floats
from .weights import LOADS_WHOLE, ForeignWeights, hold_foreign_codes

__all__ = [
    "LOADS_WHOLE",
    "ForeignWeights",
    "as_stored",
    "config_to_load",
    "fetch_weights",
    "hold_foreign_codes",
    "is_foreign",
    "refuse_mlx_floats",
]
