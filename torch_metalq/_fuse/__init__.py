"""Runs a packed model's layers on the fused operators."""

from .model import fuse
from .report import FusionReport

__all__ = ["FusionReport", "fuse"]
