"""PEFT's adapters on a packed model: opening a saved one, and merging one into the weights."""

from .merging import MergeReport, merge_adapter
from .saved import SavedAdapter, model_and_adapter

__all__ = ["MergeReport", "SavedAdapter", "merge_adapter", "model_and_adapter"]
