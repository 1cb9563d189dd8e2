"""The GGUF container. Knows no model."""

from .layout import GgufError, about, quote, tensor_type
from .metadata import Metadata, shortest_float
from .reader import GgufFile, TensorInfo, open_gguf, shard_names
from .values import find_strings
from .writer import TensorSource, metadata_bytes, write_gguf

__all__ = [
    "GgufError",
    "GgufFile",
    "Metadata",
    "TensorInfo",
    "TensorSource",
    "about",
    "find_strings",
    "metadata_bytes",
    "open_gguf",
    "quote",
    "shard_names",
    "shortest_float",
    "tensor_type",
    "write_gguf",
]
