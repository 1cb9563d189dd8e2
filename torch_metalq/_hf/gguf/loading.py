"""From a GGUF file to a transformers model whose weights stay packed."""

import os
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..._backends import present_device
from ..._gguf import GgufError, GgufFile, about
from ..._ops import check_float_dtype
from ..._stream import Amount, parse_budget
from ..assembly import empty_packed_model, fill_model
from ..streaming import advising_a_budget, check_fit, plan_store, stream_experts
from .architectures import architecture_of
from .config_loading import fit_config, own_copy, read_config
from .layout import TOKEN_TABLE, find_placements
from .source import open_source
from .streaming import check_streamable, locate_experts
from .vocabulary import PREFIX, read_vocabulary
from .weights import check_tensors, choose_formats, read_parameter


def _set_token_ids(config: Any, file: GgufFile) -> None:
    """The file's take precedence, and end tokens that the config has already are kept too."""
    if f"{PREFIX}.tokens" not in file.metadata:
        return
    vocabulary = read_vocabulary(file.metadata)
    if len(vocabulary.tokens) > config.vocab_size:
        raise GgufError(
            f"it has {len(vocabulary.tokens)} tokens, but {TOKEN_TABLE} has "
            f"{config.vocab_size} rows"
        )
    own = config.eos_token_id
    ends = [*vocabulary.end_ids(), *(own if isinstance(own, list) else [own])]
    ends = [index for index in dict.fromkeys(ends) if index is not None]
    config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    config.bos_token_id = vocabulary.ids.get("bos", config.bos_token_id)
    config.pad_token_id = vocabulary.ids.get("padding", config.pad_token_id)


def load_gguf(
    path: str | os.PathLike[str],
    filename: str | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    config: PreTrainedConfig | str | os.PathLike[str] | None = None,
    expert_budget: Amount | None = None,
) -> Any:
    """The causal language model in a GGUF file, in eval mode, with its weights still packed.

    `path` is a file, or else a folder or a repository on the Hub that holds `filename`. `device`
    defaults to the best one present, and `dtype`, that of the activations, to float32 on the CPU
    and bfloat16 on a GPU. `config`, or the name or folder of one, replaces what the file states.

    With an `expert_budget`, such as `"4GB"` or `"50%"`, experts are read as tokens choose them.
    """
    device = present_device(device)
    if dtype is None:
        # gemma3's activations overflow float16.
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    check_float_dtype(dtype, "dtype")
    if expert_budget is not None:
        parse_budget(expert_budget)
    settings = None if config is None else own_copy(config)
    file = open_source(path, filename, compact=True)
    with about(file.path):
        architecture = architecture_of(file)
        if settings is None:
            settings = read_config(file, architecture)
        else:
            architecture = fit_config(settings, file, architecture)
        _set_token_ids(settings, file)
        placements = find_placements(architecture, settings, file.tensors)
        check_tensors(file, placements)
        by_key = {placement.key: placement for placement in placements}
        if expert_budget is not None:
            check_streamable(file, by_key)
        formats = choose_formats(file, placements)

    model = empty_packed_model(settings, {key: f.name for key, f in formats.items()}, dtype)
    if expert_budget is not None:
        locate = partial(locate_experts, file, by_key)
        stream_experts(model, plan_store(model, locate, expert_budget, device))
    check_fit(model, device)
    with advising_a_budget(model, device):
        fill_model(model, lambda key: read_parameter(file, by_key[key], formats.get(key)), device)
    return model
