"""GGUF files as transformers models and tokenizers, and back."""

from .config_saving import check_exportable
from .loading import load_gguf
from .saving import save_gguf
from .tokenizer_loading import load_gguf_tokenizer

__all__ = ["check_exportable", "load_gguf", "load_gguf_tokenizer", "save_gguf"]
