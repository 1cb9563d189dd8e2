"""Speculative decoding: a drafter guesses tokens, and one recorded step checks them all."""

from .choice import check_usual_loop_drafts, drafter_for, why_not_drafted_here
from .drafter import Drafter
from .pace import MOST_GUESSES
from .steps import DraftingSteps

__all__ = [
    "MOST_GUESSES",
    "Drafter",
    "DraftingSteps",
    "check_usual_loop_drafts",
    "drafter_for",
    "why_not_drafted_here",
]
