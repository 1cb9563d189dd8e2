"""GGUF files as transformers models and tokenizers, and back."""

from .loading import load_gguf, load_gguf_tokenizer, read_outline
from .saving import check_exportable, save_gguf

__all__ = ["check_exportable", "load_gguf", "load_gguf_tokenizer", "read_outline", "save_gguf"]
