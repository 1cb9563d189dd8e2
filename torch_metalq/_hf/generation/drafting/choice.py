"""From the arguments of `generate` to a drafter."""

from typing import Any

from ... import compat, mtp
from ..recordings import Recordings
from .assistant import AssistantDrafter, is_assistant_of_gemma4
from .draft_model import ModelDrafter
from .drafter import Drafter
from .head import HeadDrafter
from .lookup import LookupDrafter


def _uses_head(config: Any) -> bool:
    return bool(config.use_mtp) and config.prompt_lookup_num_tokens is None


def check_usual_loop_drafts(model: Any, config: Any, reason: str) -> None:
    """For a call that is left to transformers for that reason, which can read few kinds of head."""
    if _uses_head(config) and not mtp.is_known_to_transformers(model):
        mtp.head_of(model)
        raise ValueError(f"use_mtp needs a recorded step, and this call has none: {reason}")


def why_not_drafted_here(model: Any, config: Any, assistance: compat.Assistance) -> str | None:
    """The kind of assisted generation, if it is one that only transformers' own loop has."""
    is_lookup = config.prompt_lookup_num_tokens is not None
    text, assistant = model.config.get_text_config(), assistance.model
    kinds = {
        "assistant_early_exit": config.assistant_early_exit is not None,
        "assistant_ensemble_weight": getattr(config, "assistant_ensemble_weight", None) is not None,
        "this family's MTP head": _uses_head(config) and not mtp.can_run(text),
        "an assistant for Gemma 3n": (
            text.model_type == "gemma3n_text"
            and not is_lookup
            and is_assistant_of_gemma4(assistant)
        ),
        "DFlash": getattr(config, "speculation_type", None) == "dflash",
        "a draft model with another vocabulary": not is_lookup and assistance.tokenizer is not None,
        "a draft model with an encoder": (
            not is_lookup and assistant is not None and assistant.config.is_encoder_decoder
        ),
    }
    return next((kind for kind, is_asked in kinds.items() if is_asked), None)


def drafter_for(model: Any, config: Any, assistant: Any, recordings: Recordings) -> Drafter:
    """In the order in which transformers looks."""
    if config.prompt_lookup_num_tokens is not None:
        return LookupDrafter(config)
    if config.use_mtp:
        return HeadDrafter(model, recordings)
    if is_assistant_of_gemma4(assistant):
        return AssistantDrafter(model, assistant, recordings)
    return ModelDrafter(assistant, config.max_length)
