"""Experts that are read from their file as tokens choose them, within a budget of memory."""

from .budget import Amount, parse_budget
from .layer import StreamedMoE, find_store, refuse_if_streamed
from .report import StreamingReport, streaming_report

__all__ = [
    "Amount",
    "StreamedMoE",
    "StreamingReport",
    "find_store",
    "parse_budget",
    "refuse_if_streamed",
    "streaming_report",
]
