"""The GGUF container. Knows no model."""

from .errors import GgufError
from .header import TensorInfo
from .reader import GgufFile, open_gguf
from .writer import TensorSource, write_gguf

__all__ = ["GgufError", "GgufFile", "TensorInfo", "TensorSource", "open_gguf", "write_gguf"]
