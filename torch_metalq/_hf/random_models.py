"""Models of a given shape with random weights, and their parts, to time without a download."""

from collections.abc import Mapping
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
)

from .._formats import FORMATS
from .._formats.samples import random_packed
from .._quantize.plan import plan_packing
from . import compat
from .assembly import empty_packed_model, fill_model

_DEVIATION = 0.02
# The ranges of a recurrent layer's parameters. Its state then lasts for tens of tokens or more.
_RECURRENT_RANGES = {".A_log": (0.0, 2.0), ".dt_bias": (-7.0, -3.0), ".conv1d.weight": (-0.5, 0.5)}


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
        for ending, bounds in _RECURRENT_RANGES.items():
            if key.endswith(ending):
                return values.uniform_(*bounds)
        return values.normal_(1 if "norm" in key else 0, _DEVIATION)

    if formats:
        model = empty_packed_model(config, formats, dtype)
    fill_model(model, make, device)
    return model


def float_experts_module(gate_up: torch.Tensor, down: torch.Tensor) -> torch.nn.Module:
    """transformers' own SiLU-gated experts over these very tensors, with `grouped_mm`."""
    count, hidden, inner = down.shape
    sizes: dict[str, Any] = {
        "num_experts": count,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
    }
    with torch.device("meta"):
        module = compat.grouped_mm_experts(Qwen3MoeConfig(**sizes))
    module.gate_up_proj = torch.nn.Parameter(gate_up, requires_grad=False)
    module.down_proj = torch.nn.Parameter(down, requires_grad=False)
    return module


def byte_tokenizer() -> Any:
    """The least that llama.cpp accepts in a file: every byte, one merge, and an end."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def word_tokenizer(size: int) -> Any:
    """One with a word for each of so many tokens, and a chat template that adds none."""
    backend = Tokenizer(models.WordLevel({f"w{i}.": i for i in range(size)}, "w0."))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
