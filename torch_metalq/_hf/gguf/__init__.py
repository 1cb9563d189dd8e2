"""GGUF files as transformers models and tokenizers, and back."""

from .loading import load_gguf
from .tokenizer_loading import load_gguf_tokenizer

__all__ = ["load_gguf", "load_gguf_tokenizer"]
