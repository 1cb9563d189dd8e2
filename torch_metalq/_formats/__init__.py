"""The weight formats: their table, encoders, reference decoders and recipes."""

from .decoding import decode, format_for, from_ggml, split_tails
from .encoding import (
    check_encodable,
    check_has_encoder,
    check_importance,
    encode,
    quantize,
    row_chunks,
    wants_importance,
)
from .narrowing import narrow, narrowed_format
from .table import BY_GGML_TYPE, CODEBOOK_NAMES, FORMATS, SCALED, Format, codebook, find_format

__all__ = [
    "BY_GGML_TYPE",
    "CODEBOOK_NAMES",
    "FORMATS",
    "SCALED",
    "Format",
    "check_encodable",
    "check_has_encoder",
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
    "split_tails",
    "wants_importance",
]
