"""The format table, and packing float weights into it."""

from .packing import check_encodable, encode, quantize, row_chunks
from .table import FORMATS, Format, find_format

__all__ = [
    "FORMATS",
    "Format",
    "check_encodable",
    "encode",
    "find_format",
    "quantize",
    "row_chunks",
]
