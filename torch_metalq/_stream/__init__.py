"""Experts that are read from their file as tokens choose them, within a budget of memory."""

from .._base.amounts import Amount
from .budget import NOT_PACKED, parse_budget
from .files import Locate, locate_in_gguf
from .layer import StreamedMoE, find_store, refuse_if_streamed
from .model import (
    StreamedCheckpoint,
    StreamingReport,
    advising_a_budget,
    check_fit,
    is_distributed,
    stream_experts,
    streaming_report,
)

__all__ = [
    "NOT_PACKED",
    "Amount",
    "Locate",
    "StreamedCheckpoint",
    "StreamedMoE",
    "StreamingReport",
    "advising_a_budget",
    "check_fit",
    "find_store",
    "is_distributed",
    "locate_in_gguf",
    "parse_budget",
    "refuse_if_streamed",
    "stream_experts",
    "streaming_report",
]
