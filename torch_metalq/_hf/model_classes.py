"""Which of transformers' classes runs a config: the one for text, or the one for pictures too."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def _is_causal(config: Any) -> bool:
    is_remote = AutoModelForCausalLM.__name__ in (getattr(config, "auto_map", None) or ())
    return is_remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def has_vision(config: Any) -> bool:
    """A checkpoint may keep an image-text config, though only its language model was saved."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    if getattr(config, "vision_config", True) is None:
        return False
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    for_text: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
    return for_text is whole or config.architectures != [for_text.__name__]


def needs_vision(config: Any) -> bool:
    """Whether transformers has no class that runs its text alone."""
    return has_vision(config) and not _is_causal(config)


def auto_class(config: Any, with_vision: bool) -> Any:
    """Without `with_vision`, a vision tower is left out wherever transformers can do that."""
    if needs_vision(config) or (with_vision and has_vision(config)):
        return AutoModelForImageTextToText
    if not _is_causal(config):
        raise ValueError(
            f"a {config.model_type} model is neither a causal language model nor an image-text "
            "model; to pack it, call torch_metalq.quantize_model from Python"
        )
    return AutoModelForCausalLM
