"""Everything that touches transformers. Imported on demand, because that takes seconds."""

from .conversation import Conversation, Reply, Sampling
from .evaluation import Reference, copy_sharing_weights
from .experts import float_experts_module
from .loading import ImportanceSource, LoadedModel, load_float, load_quantized

__all__ = [
    "Conversation",
    "ImportanceSource",
    "LoadedModel",
    "Reference",
    "Reply",
    "Sampling",
    "copy_sharing_weights",
    "float_experts_module",
    "load_float",
    "load_quantized",
]
