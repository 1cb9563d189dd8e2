"""A model's multi-token prediction (MTP) head, which drafts tokens for it."""

from .checkpoint import SAVED_PREFIX, as_saved
from .head import Head, Weights, can_run, head_config, most_head_bytes
from .kept import (
    apply_to_head,
    forgetting_head,
    head_of,
    head_to_save,
    is_known_to_transformers,
    note_checkpoint,
    note_head,
    pack_head_too,
)

__all__ = [
    "SAVED_PREFIX",
    "Head",
    "Weights",
    "apply_to_head",
    "as_saved",
    "can_run",
    "forgetting_head",
    "head_config",
    "head_of",
    "head_to_save",
    "is_known_to_transformers",
    "most_head_bytes",
    "note_checkpoint",
    "note_head",
    "pack_head_too",
]
