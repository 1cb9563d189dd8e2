"""Everything that touches transformers. Imported on demand, because that takes seconds."""

from .conversation import Conversation, Reply, Sampling
from .experts import float_experts_module
from .loading import LoadedModel, load_quantized

__all__ = [
    "Conversation",
    "LoadedModel",
    "Reply",
    "Sampling",
    "float_experts_module",
    "load_quantized",
]
