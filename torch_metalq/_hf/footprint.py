"""The bytes that a model needs beyond its weights, from an outline of it on the meta device."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from .._base.text import first_line
from .._gguf import metadata_bytes
from .._quantize.survey import find_matrices, is_router
from . import compat, mtp
from .generation import cache_argument
from .source import Source

# Its name, shape and offset, its padding, and a folder's entry for its format. A stack of experts
# may become two tensors.
_BYTES_A_TENSOR = 400
_CONFIG_BYTES = 20_000


def cache_bytes(outline: Any, tokens: int) -> int:
    """Its float cache for one sequence of that length, with any recurrent state."""
    cache = DynamicCache(config=outline.config)
    try:
        with torch.no_grad(), torch.device("meta"):
            outline.to("meta")(torch.zeros(1, 1, dtype=torch.long), **{cache_argument(): cache})
    except Exception as error:
        raise ValueError(f"its cache cannot be measured: {first_line(error)}") from error
    total = 0
    for layer in cache.layers:
        held = min(tokens, getattr(layer, "sliding_window", None) or tokens)
        pair = (getattr(layer, name, None) for name in ("keys", "values"))
        states = (getattr(layer, name, {}).values() for name in compat.STATE_FIELDS)
        total += held * sum(vectors.nbytes for vectors in pair if vectors is not None)
        total += sum(state.nbytes for each in states for state in each if state is not None)
    if not total:
        raise ValueError("its cache is of a kind that cannot be measured")
    return total


def _tokenizer_bytes(outline: Any, tokenizer: Any, as_gguf: bool) -> int:
    if as_gguf:
        from .gguf import tokenizer_metadata

        return metadata_bytes(tokenizer_metadata(outline, tokenizer))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return sum(file.stat().st_size for file in Path(folder).rglob("*"))


def _widening(outline: Any) -> int:
    """A GGUF file holds norms, biases, routers and convolutions in float32."""
    matrices = find_matrices(outline)
    plain = (m for m in matrices if m.takes_activations or m.is_table)
    kept = {id(m.parameter) for m in plain if not is_router(outline, m.uses[0])}
    floats = (p for p in outline.parameters() if p.is_floating_point() and id(p) not in kept)
    return sum(max(0, 4 - p.itemsize) * p.numel() for p in floats)


def saving_overhead(outline: Any, source: Source, as_gguf: bool) -> int:
    """At most this much more than its weights is written when the model is saved."""
    headers = _CONFIG_BYTES + _BYTES_A_TENSOR * len(outline.state_dict())
    widening = _widening(outline) if as_gguf else 0
    head = mtp.most_head_bytes(outline.config, source.tensor_names())
    return headers + widening + head + _tokenizer_bytes(outline, source.load_tokenizer(), as_gguf)
