"""The transformers config of the model in a file."""

import copy
import os
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from ..._gguf import GgufError, GgufFile, Metadata
from .architectures import (
    BY_MODEL_TYPE,
    WINDOW_KEY,
    WINDOW_PATTERN_KEY,
    Architecture,
    gemma_query_scalar,
    head_size,
    sliding_layers,
)
from .layout import HEAD, TOKEN_TABLE
from .rope import FACTOR_TENSORS, read_rope


def _longest_side(file: GgufFile) -> int:
    """No true size exceeds it, which keeps a false one from being allocated."""
    return max((max(t.shape, default=1) for t in file.tensors.values() if t.nbytes), default=1)


def _layer_count(file: GgufFile, keys: Metadata) -> int:
    count = keys.count("block_count")
    held = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    if count > len(held):
        raise GgufError(
            f"{keys.name('block_count')} is {count}, but it has tensors for {len(held)} layers"
        )
    return count


def _token_table(file: GgufFile) -> dict[str, Any]:
    if TOKEN_TABLE not in file.tensors:
        raise GgufError(f"it lacks the tensor {TOKEN_TABLE}")
    table = file.tensors[TOKEN_TABLE]
    if len(table.shape) != 2 or not table.nbytes:
        raise GgufError(f"{TOKEN_TABLE} should be a matrix, but has shape {list(table.shape)}")
    return {"vocab_size": table.shape[0], "tie_word_embeddings": HEAD not in file.tensors}


def _attention_sizes(keys: Metadata, longest: int) -> dict[str, int]:
    hidden = keys.count("embedding_length", most=longest)
    heads = keys.count("attention.head_count", most=longest)
    shared = keys.count("attention.head_count_kv", heads, most=heads)
    if heads % shared:
        name = keys.name("attention.head_count_kv")
        raise GgufError(f"{name} is {shared}, which does not divide its {heads} heads")
    size = keys.count("attention.key_length", max(1, hidden // heads), most=longest)
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "head_dim": size,
    }


def _windows(keys: Metadata, architecture: Architecture, layers: int) -> dict[str, Any]:
    if not architecture.has_window:
        return {}
    # Every gpt-oss has a window, so there its absence is a fault.
    window = keys.count(WINDOW_KEY, None if architecture.name == "gpt-oss" else 0, least=0)
    if architecture.window_period is None:
        return {"sliding_window": window or None}
    if isinstance(keys.peek(WINDOW_PATTERN_KEY), list):
        slides = keys.items(WINDOW_PATTERN_KEY, bool, layers)
    else:
        period = keys.count(WINDOW_PATTERN_KEY, architecture.window_period, least=0)
        slides = sliding_layers(layers, period)
    return {
        # These models build the sliding mask even if no layer uses it.
        "sliding_window": window or keys.count("context_length"),
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
    }


def _multipliers(keys: Metadata, architecture: Architecture, head_size: int) -> dict[str, float]:
    neutral = {"attention_multiplier": head_size**-0.5}
    return {
        name: keys.number(key, neutral.get(name, 1.0))
        for name, key in architecture.multipliers.items()
    }


def read_config(file: GgufFile, architecture: Architecture) -> Any:
    keys = Metadata(file.metadata, architecture.name)
    table, longest, layers = _token_table(file), _longest_side(file), _layer_count(file, keys)
    attention = _attention_sizes(keys, longest)
    size = attention["head_dim"]
    settings = {
        "num_hidden_layers": layers,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        # The defaults of a config's class may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **table,
        **attention,
        **{name: keys.count(key, most=longest) for name, key in architecture.sizes.items()},
        **{name: f"blk.0.{tensor}" in file.tensors for name, tensor in architecture.biases.items()},
        **copy.deepcopy(architecture.assumed),
        **_multipliers(keys, architecture, size),
        **_windows(keys, architecture, layers),
        **read_rope(file, architecture, size),
    }
    if "num_experts_per_tok" in settings:
        keys.count("expert_used_count", most=keys.count("expert_count"))
    if architecture.name == "gemma3":
        hidden, heads = attention["hidden_size"], attention["num_attention_heads"]
        settings["query_pre_attn_scalar"] = gemma_query_scalar(layers, hidden, heads, size)
        if keys.peek("final_logit_softcapping"):
            settings["final_logit_softcapping"] = keys.number("final_logit_softcapping")
    try:
        return AutoConfig.for_model(architecture.model_type, **settings)
    except (StrictDataclassError, ValueError) as error:
        cause = error.__cause__ or error
        raise GgufError(f"transformers refuses the model that it describes: {cause}") from error


def own_copy(config: PreTrainedConfig | str | os.PathLike[str]) -> Any:
    """The text model's config, without the quantisation of the checkpoint that it came from."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = AutoConfig.from_pretrained(path if path.exists() else os.fspath(config))
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(
            f"config should be a transformers config, a name or a folder, got {config!r}"
        )
    own = copy.deepcopy(config.get_text_config())
    vars(own).pop("quantization_config", None)
    return own


def fit_config(config: Any, file: GgufFile, found: Architecture) -> Architecture:
    """Give a caller's config what only the file can know. Returns that config's row."""
    architecture = BY_MODEL_TYPE.get(config.model_type)
    if architecture is None or architecture.name != found.name:
        raise GgufError(f"it holds a {found.name} model, but the config is of {config.model_type}")
    settings = _token_table(file)
    has_factors = any(name in file.tensors for name in FACTOR_TENSORS)
    if has_factors and config.rope_parameters.get("rope_type") == "default":
        settings |= read_rope(file, architecture, head_size(config))
    config.update(settings)
    return architecture
