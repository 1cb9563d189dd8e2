"""From the arguments of `generate` to a drafter."""

from typing import Any

from .draft_model import ModelDrafter
from .drafter import Drafter
from .lookup import LookupDrafter


def why_not_drafted_here(config: Any, assistant: Any, assistant_tokenizer: Any) -> str | None:
    """The kind of assisted generation, if it is one that only transformers' own loop has."""
    is_lookup = config.prompt_lookup_num_tokens is not None
    name = "" if is_lookup else type(assistant).__name__
    kinds = {
        "assistant_early_exit": config.assistant_early_exit is not None,
        "assistant_ensemble_weight": getattr(config, "assistant_ensemble_weight", None) is not None,
        "use_mtp": not is_lookup and getattr(config, "use_mtp", None),
        "Gemma 4's assistant": name.startswith(("Gemma4Assistant", "Gemma4UnifiedAssistant")),
        "DFlash": getattr(config, "speculation_type", None) == "dflash",
        "a draft model with another vocabulary": not is_lookup and assistant_tokenizer is not None,
        "a draft model with an encoder": (
            not is_lookup and assistant is not None and assistant.config.is_encoder_decoder
        ),
    }
    return next((kind for kind, is_asked in kinds.items() if is_asked), None)


def drafter_for(model: Any, config: Any, assistant: Any) -> Drafter:
    """In the order in which transformers looks."""
    if config.prompt_lookup_num_tokens is not None:
        return LookupDrafter(config)
    return ModelDrafter(assistant, config.max_length)
