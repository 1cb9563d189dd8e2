"""GGUF files as transformers models and tokenizers, and back."""

from .loading import (
    load_gguf,
    load_gguf_processor,
    load_gguf_tokenizer,
    locate_projector,
    read_outline,
)
from .projector_files import projector_beside
from .saving import check_exportable, growth_in_gguf, save_gguf, tokenizer_metadata
from .vision import projector_to_save

__all__ = [
    "check_exportable",
    "growth_in_gguf",
    "load_gguf",
    "load_gguf_processor",
    "load_gguf_tokenizer",
    "locate_projector",
    "projector_beside",
    "projector_to_save",
    "read_outline",
    "save_gguf",
    "tokenizer_metadata",
]
