"""What a GGUF file or a folder of safetensors files holds, in one form, from headers alone."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
from safetensors import SafetensorError

from .._base.text import format_names
from .._formats import find_format
from .._gguf import open_gguf
from .weight_files import SAMPLE_DIGEST, check_readable, check_saved_together, opened

# How a saved folder's config.json names this library, and the layout that the folder has.
METHOD = "metalq"
FORMAT_VERSION = 2

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_JSON_FILES = (
    *(INDEX, "tokenizer_config.json", "tokenizer.json"),
    *("vocab.json", "special_tokens_map.json", "added_tokens.json"),
)
# A fact's name: its GGUF key under the architecture's, then what different configs call it.
_SIZES = {
    "layers": ("block_count", "num_hidden_layers", "n_layer"),
    "hidden_size": ("embedding_length", "hidden_size", "n_embd"),
    "feed_forward_size": ("feed_forward_length", "intermediate_size"),
    "attention_heads": ("attention.head_count", "num_attention_heads", "n_head"),
    "key_value_heads": ("attention.head_count_kv", "num_key_value_heads"),
    "experts": ("expert_count", "num_local_experts", "num_experts", "n_routed_experts"),
    "experts_per_token": ("expert_used_count", "num_experts_per_tok"),
    "context_length": ("context_length", "max_position_embeddings", "n_positions"),
}
_FILE_TYPES = {
    41: "Q2_0",
    **{int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType if "_" in kind.name},
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    # In values, outermost first.
    shape: tuple[int, ...]
    nbytes: int
    file: Path


@dataclass(frozen=True)
class Contents:
    container: str
    files: Sequence[Path]
    # None where the file does not say.
    facts: dict[str, Any]
    metadata: dict[str, Any]
    tensors: Sequence[StoredTensor]
    # Not so where another library has packed several weights into each stored value.
    values_are_parameters: bool = True

    def _totals(self, tensors: Sequence[StoredTensor]) -> dict[str, Any]:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        values = sum(math.prod(tensor.shape) for tensor in tensors)
        parameters = values if self.values_are_parameters else None
        return {
            "tensor_count": len(tensors),
            "tensor_bytes": nbytes,
            "parameters": parameters,
            "bits_per_weight": 8 * nbytes / parameters if parameters else None,
        }

    def sizes(self) -> dict[str, Any]:
        """Of the whole, and under "types" of each type of tensor, the largest first."""
        types = dict.fromkeys(tensor.type for tensor in self.tensors)
        totals = {name: self._totals([t for t in self.tensors if t.type == name]) for name in types}
        return {
            "file_bytes": sum(file.stat().st_size for file in self.files),
            **self._totals(self.tensors),
            "types": dict(sorted(totals.items(), key=lambda item: -item[1]["tensor_bytes"])),
        }


def check_format_version(quantization_config: Mapping[str, Any], source: object) -> None:
    version = quantization_config.get("format_version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"{source}: format_version must be a positive integer, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format_version {version}, and this torch-metalq reads up to "
            f"{FORMAT_VERSION}; upgrade torch-metalq"
        )


def read_contents(path: Path) -> Contents:
    if path.is_dir():
        return _folder_contents(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if path.suffix == ".safetensors":
        raise ValueError(f"{path} is only part of a checkpoint; name its folder")
    return _gguf_contents(path)


def _gguf_contents(path: Path) -> Contents:
    file = open_gguf(path)
    metadata = file.metadata
    architecture = metadata.get("general.architecture")
    file_type, tokens = metadata.get("general.file_type"), metadata.get("tokenizer.ggml.tokens")
    facts = {
        "name": metadata.get("general.name"),
        "architecture": architecture,
        "format": _FILE_TYPES.get(file_type) if isinstance(file_type, int) else None,
        **{fact: metadata.get(f"{architecture}.{key}") for fact, (key, *_) in _SIZES.items()},
        "vocabulary": len(tokens) if isinstance(tokens, list) else None,
    }
    tensors = [
        StoredTensor(info.name, info.type_name, info.shape, info.nbytes, info.path)
        for info in file.tensors.values()
    ]
    return Contents(f"GGUF version {file.version}", file.paths, facts, metadata, tensors)


def _folder_contents(folder: Path) -> Contents:
    config_path = folder / "config.json"
    config = read_json(config_path) if config_path.exists() else {}
    quantization = _section(config, "quantization_config", config_path)
    is_ours = quantization.get("quant_method") == METHOD
    if is_ours:
        check_format_version(quantization, config_path)
    files = weight_files_in(folder)
    tensors = read_headers(files)
    if is_ours:
        formats = _section(quantization, "formats", config_path)
        tensors = _with_formats(tensors, formats)
        check_saved_together(files, formats, quantization.get(SAMPLE_DIGEST))
    text = config | _section(config, "text_config", config_path)
    facts = {
        "architecture": config.get("model_type"),
        "format": quantization.get("format" if is_ours else "quant_method"),
        **{
            fact: next((text[key] for key in keys if key in text), None)
            for fact, (_, *keys) in _SIZES.items()
        },
        "vocabulary": text.get("vocab_size"),
    }
    container = "safetensors, packed by torch-metalq" if is_ours else "safetensors"
    return Contents(container, files, facts, config, tensors, is_ours or not quantization)


def read_json(path: Path) -> dict[str, Any]:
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


def weight_files_in(folder: Path) -> list[Path]:
    """In transformers' order of preference, since some folders hold the weights twice."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (index := folder / INDEX).exists():
        names = _section(read_json(index), "weight_map", index).values()
        files = sorted({folder / str(name) for name in names})
    else:
        # macOS leaves a hidden ._ file beside each one on a foreign disk.
        files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        ggufs = sorted(path.name for path in folder.glob("*.gguf"))
        hint = f"; name one of its GGUF files: {format_names(ggufs)}" if ggufs else ""
        raise ValueError(f"{folder} holds no safetensors checkpoint{hint}")
    return files


@contextmanager
def naming_damaged_file(find_folder: Callable[[], Path | None]) -> Iterator[None]:
    """transformers passes on its parsers' errors, which do not say what they were reading."""
    try:
        yield
    except SafetensorError:
        if folder := find_folder():
            check_readable(weight_files_in(folder))
        raise
    except Exception as error:
        # The tokenizers library has no class of its own.
        if type(error) in (Exception, json.JSONDecodeError, UnicodeDecodeError):
            folder = find_folder()
            for name in _JSON_FILES:
                if folder and (folder / name).exists():
                    read_json(folder / name)
        raise


def _bits(dtype: str) -> int:
    """Every name but BOOL has its width first: BF16, F8_E4M3, F4."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8


def _read_tensors(path: Path) -> list[StoredTensor]:
    with opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        found = [(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    return [
        StoredTensor(name, dtype, shape, math.prod(shape) * _bits(dtype) // 8, path)
        for name, dtype, shape in found
    ]


def read_headers(files: Sequence[Path]) -> list[StoredTensor]:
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
