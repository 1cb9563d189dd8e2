"""Everything that touches transformers. Imported on demand, because that takes seconds."""

from .conversation import Conversation, Reply, Sampling
from .loading import LoadedModel, load_quantized

__all__ = ["Conversation", "LoadedModel", "Reply", "Sampling", "load_quantized"]
