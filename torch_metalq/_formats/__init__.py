"""The format table, and packing float weights into it."""

from .codebooks import CODEBOOK_NAMES, codebook
from .decoding import decode
from .importance import check_importance, wants_importance
from .packing import check_encodable, encode, quantize, row_chunks
from .table import FORMATS, Format, find_format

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
    "quantize",
    "row_chunks",
    "wants_importance",
]
