"""What `inspect` finds in a GGUF file or a checkpoint, in one form for both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from .._gguf import open_gguf

# A fact's name, and its key under the architecture's.
_GGUF_SIZES = {
    "layers": "block_count",
    "hidden_size": "embedding_length",
    "feed_forward_size": "feed_forward_length",
    "attention_heads": "attention.head_count",
    "key_value_heads": "attention.head_count_kv",
    "experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "context_length": "context_length",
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

    @property
    def values(self) -> int:
        return math.prod(self.shape)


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


def gguf_contents(path: Path) -> Contents:
    file = open_gguf(path)
    metadata = file.metadata
    architecture = metadata.get("general.architecture")
    file_type, tokens = metadata.get("general.file_type"), metadata.get("tokenizer.ggml.tokens")
    facts = {
        "name": metadata.get("general.name"),
        "architecture": architecture,
        "format": _FILE_TYPES.get(file_type) if isinstance(file_type, int) else None,
        **{fact: metadata.get(f"{architecture}.{key}") for fact, key in _GGUF_SIZES.items()},
        "vocabulary": len(tokens) if isinstance(tokens, list) else None,
    }
    tensors = [
        StoredTensor(info.name, info.type_name, info.shape, info.nbytes, info.path)
        for info in file.tensors.values()
    ]
    return Contents(f"GGUF version {file.version}", file.paths, facts, metadata, tensors)
