"""The weight formats: their table, encoders, reference decoders and recipes."""

from .decoding import decode, format_for, from_ggml
from .encoding import (
    check_encodable,
    check_importance,
    encode,
    quantize,
    row_chunks,
    wants_importance,
)
from .narrowing import narrow, narrowed_format
from .table import CODEBOOK_NAMES, FORMATS, Format, codebook, find_format

__all__ = [
    "CODEBOOK_NAMES",
    "FORMATS",
    "Format",
    "check_encodable",
    "check_importance",
    "codebook",
    "decode",
    "encode",
    "find_format",
    "format_for",
    "from_ggml",
    "narrow",
    "narrowed_format",
    "quantize",
    "row_chunks",
    "wants_importance",
]
