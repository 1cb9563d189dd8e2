"""Models of a given shape with random weights, made on the device without a download."""

from collections.abc import Mapping
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedTokenizerFast,
)

from .._formats import FORMATS
from .._formats.samples import random_packed
from .._quantize.plan import plan_packing
from .assembly import empty_packed_model, fill_model

_DEVIATION = 0.02


def config_of(settings: Mapping[str, Any]) -> Any:
    return AutoConfig.for_model(**settings)


def import_model_class(model_type: str) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[model_type]]


def random_model(config: Any, format: str | None, device: torch.device, dtype: torch.dtype) -> Any:
    """`format` is a format, a recipe, or None for float."""
    model = empty_packed_model(config, {}, dtype)
    formats = {}
    if format is not None:
        plan = plan_packing(model, format, (), None, None, values_to_come=True)
        formats = {key: chosen.name for key, chosen in plan.formats.items()}
    shapes = {key: tuple(empty.shape) for key, empty in model.state_dict().items()}

    def make(key: str) -> torch.Tensor:
        if key in formats:
            return random_packed(FORMATS[formats[key]], shapes[key], device)
        values = torch.empty(shapes[key], dtype=dtype, device=device)
        return values.normal_(1 if "norm" in key else 0, _DEVIATION)

    if formats:
        model = empty_packed_model(config, formats, dtype)
    fill_model(model, make, device)
    return model


def byte_tokenizer() -> Any:
    """The least that llama.cpp accepts in a file: every byte, one merge, and an end."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
