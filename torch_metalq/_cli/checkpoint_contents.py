"""The contents of a folder of safetensors files, from their headers and config.json."""

import json
import math
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .._formats import find_format
from .._formats.checkpoint import METHOD, check_format_version
from .._text import format_names
from .contents import Contents, StoredTensor

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

# A fact's name, and what different models' configs call it.
_CONFIG_SIZES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("hidden_size", "n_embd"),
    "feed_forward_size": ("intermediate_size",),
    "attention_heads": ("num_attention_heads", "n_head"),
    "key_value_heads": ("num_key_value_heads",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "context_length": ("max_position_embeddings", "n_positions"),
    "vocabulary": ("vocab_size",),
}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not a JSON object")
    return value


def _section(parent: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    section = parent.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{path}: {key} is not a JSON object")
    return section


def _weight_files(folder: Path) -> list[Path]:
    """In transformers' order of preference, since some folders hold the weights twice."""
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if (index := folder / _INDEX).exists():
        names = _section(_read_json(index), "weight_map", index).values()
        files = sorted({folder / str(name) for name in names})
    else:
        # macOS leaves a hidden ._ file beside each one on a foreign disk.
        files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        ggufs = sorted(path.name for path in folder.glob("*.gguf"))
        hint = f"; name one of its GGUF files: {format_names(ggufs)}" if ggufs else ""
        raise ValueError(f"{folder} holds no safetensors checkpoint{hint}")
    return files


def _bits(dtype: str) -> int:
    """Every name but BOOL has its width first: BF16, F8_E4M3, F4."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8


def _read_tensors(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        # With "pt", torch would map the whole file as writable memory.
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = [(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        with path.open("rb") as start:
            is_pointer = start.read(32).startswith(b"version https://git-lfs")
        cause = "it is a git-lfs pointer; run `git lfs pull`" if is_pointer else error
        raise ValueError(f"{path} cannot be read as safetensors: {cause}") from error
    return [
        StoredTensor(name, dtype, shape, math.prod(shape) * _bits(dtype) // 8, path)
        for name, dtype, shape in found
    ]


def _read_all_tensors(files: list[Path]) -> list[StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for tensor in _read_tensors(file):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ValueError(f"{file}: the tensor {tensor.name!r} is also in {first.file.name}")
    return list(tensors.values())


def _as_packed(tensor: StoredTensor, format_name: str) -> StoredTensor:
    try:
        format = find_format(format_name)
        if tensor.type != "U8" or not tensor.shape:
            raise ValueError(f"it should be U8 rows, but is {tensor.type} {list(tensor.shape)}")
        shape = (*tensor.shape[:-1], format.row_width(tensor.shape[-1]))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{tensor.file}: config.json gives {tensor.name!r} the format {format_name!r}: {error}"
        ) from error
    return replace(tensor, type=format.name.upper(), shape=shape)


def _with_formats(tensors: list[StoredTensor], formats: dict[str, Any]) -> list[StoredTensor]:
    tensors = [_as_packed(t, formats[t.name]) if t.name in formats else t for t in tensors]
    if unexplained := [repr(tensor.name) for tensor in tensors if tensor.type == "U8"]:
        warnings.warn(
            f"config.json gives no format for {format_names(unexplained)}, "
            "so each of their bytes is counted as a parameter",
            stacklevel=2,
        )
    return tensors


def _sizes(config: dict[str, Any]) -> dict[str, Any]:
    return {
        fact: next((config[key] for key in keys if key in config), None)
        for fact, keys in _CONFIG_SIZES.items()
    }


def checkpoint_contents(folder: Path) -> Contents:
    config_path = folder / "config.json"
    config = _read_json(config_path) if config_path.exists() else {}
    quantization = _section(config, "quantization_config", config_path)
    is_ours = quantization.get("quant_method") == METHOD
    if is_ours:
        check_format_version(quantization, config_path)
    files = _weight_files(folder)
    tensors = _read_all_tensors(files)
    if is_ours:
        tensors = _with_formats(tensors, _section(quantization, "formats", config_path))
    facts = {
        "architecture": config.get("model_type"),
        "format": quantization.get("format" if is_ours else "quant_method"),
        **_sizes(config | _section(config, "text_config", config_path)),
    }
    container = "safetensors, packed by torch-metalq" if is_ours else "safetensors"
    return Contents(container, files, facts, config, tensors, is_ours or not quantization)
