"""The layers that hold packed weights."""

from .dense import QuantEmbedding, QuantLinear
from .moe import QuantMoE

__all__ = ["QuantEmbedding", "QuantLinear", "QuantMoE"]
