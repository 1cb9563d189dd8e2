"""Rotary embeddings: a config's `rope_parameters` from a file, and back.

Factors that a file holds as tensors become part of the config, so that they are saved with it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._gguf import GgufError, GgufFile, Metadata, quote, shortest_float
from .architectures import Architecture

_FIXED, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
FACTOR_TENSORS = (_FIXED, _SHORT, _LONG)

_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_ATTENTION_KEY = "rope.scaling.attn_factor"
_YARN_BETAS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Llama 3.1, 3.2 and 3.3 differ only in their factor.
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


def _llama3_factors(rope: dict[str, Any], size: int) -> Tensor:
    """What each frequency is divided by."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2, device="cpu").double() / size)
    turns = rope[_ORIGINAL] * frequencies / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    factors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return factors.float()


def _yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _read_factors(file: GgufFile, name: str, size: int) -> Tensor:
    if name not in file.tensors:
        raise GgufError(f"it lacks the tensor {name}, which its rope scaling needs")
    info = file.tensors[name]
    if info.shape != (size // 2,) or not info.dtype.is_floating_point:
        raise GgufError(
            f"{name} should be {size // 2} floats, but is {info.type_name} {list(info.shape)}"
        )
    factors = file.read(name).float()
    if not (factors.isfinite() & (factors > 0)).all():
        raise GgufError(f"{name} should hold positive numbers, but is {quote(factors.tolist())}")
    return factors


def _longrope(
    short: Tensor, long: Tensor, original: int, context: int, attention: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": [shortest_float(factor) for factor in short.tolist()],
        "long_factor": [shortest_float(factor) for factor in long.tolist()],
        _ORIGINAL: original,
        "factor": max(context / original, 1.0),
        "attention_factor": attention,
    }


def _read_yarn(keys: Metadata, factor: float, context: int) -> dict[str, Any]:
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        _ORIGINAL: keys.count(_ORIGINAL_KEY, context),
        # gpt-oss was trained without rounding, and its older files do not say so.
        "truncate": keys.flag("rope.scaling.yarn_truncate", keys.prefix != "gpt-oss"),
    }
    rope |= {name: keys.number(key) for name, key in _YARN_BETAS.items() if key in keys}
    if _ATTENTION_KEY in keys:
        rope["attention_factor"] = keys.number(_ATTENTION_KEY) * _yarn_magnitude(factor)
    elif "rope.scaling.yarn_attn_factor" in keys:
        rope["attention_factor"] = keys.number("rope.scaling.yarn_attn_factor")
    return rope


def _read_scaling(file: GgufFile, keys: Metadata, theta: float, size: int) -> dict[str, Any]:
    context = keys.count("context_length")
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise GgufError(f"unknown rope scaling {quote(kind)} in {keys.name('rope.scaling.type')}")
    # Early files have the second key. Zero means no scaling.
    stated = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.peek(key)]
    factor = keys.number(stated[0]) if stated and kind != "none" else 1.0
    held = [name for name in FACTOR_TENSORS if name in file.tensors]
    if held and (kind == "yarn" or (held[0] == _FIXED and len(held) > 1)):
        other = "YaRN" if kind == "yarn" else held[1]
        raise GgufError(f"transformers cannot apply {held[0]} together with {other}")

    if held == [_FIXED]:
        factors = factor * _read_factors(file, _FIXED, size)
        llama3 = {"rope_type": "llama3", "factor": shortest_float(float(factors.max()))}
        llama3 |= _LLAMA3_BAND
        if torch.allclose(factors, _llama3_factors(llama3 | {"rope_theta": theta}, size), 1e-5):
            return llama3
        # The one kind of scaling in transformers that takes any factors.
        return _longrope(factors, factors, context, context, 1.0)
    if held or kind == "longrope":
        short, long = (factor * _read_factors(file, name, size) for name in (_SHORT, _LONG))
        original = keys.count(_ORIGINAL_KEY)
        return _longrope(short, long, original, context, keys.number(_ATTENTION_KEY, 1.0))
    if kind == "yarn":
        return _read_yarn(keys, factor, context)
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def read_rope(file: GgufFile, architecture: Architecture, head_size: int) -> dict[str, Any]:
    """Arguments for the config."""
    keys = Metadata(file.metadata, architecture.name)
    is_phi = architecture.name == "phi3"
    # Only phi3's code in transformers can rotate a part of each head.
    least = 2 if is_phi else head_size
    size = keys.count("rope.dimension_count", head_size, least, most=head_size)
    if size % 2:
        raise GgufError(f"rotary embeddings need an even number of values a head, not {size}")
    theta = keys.number("rope.freq_base", 10_000.0)
    rope = {"rope_theta": theta, **_read_scaling(file, keys, theta, size)}
    if is_phi:
        share = size / head_size
        # transformers truncates the product.
        rope["partial_rotary_factor"] = share if head_size * share >= size else share + 1e-9
        original = rope.get(_ORIGINAL) or keys.count(_ORIGINAL_KEY, keys.count("context_length"))
        return {"rope_parameters": rope, _ORIGINAL: original}
    if architecture.name == "gemma3":
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
        return {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    return {"rope_parameters": rope}


def _describe_yarn(rope: dict[str, Any], factor: float) -> dict[str, Any]:
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        _ORIGINAL_KEY: rope[_ORIGINAL],
        "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
    }
    keys |= {key: float(rope[name]) for name, key in _YARN_BETAS.items() if rope.get(name)}
    attention = rope.get("attention_factor")
    if attention is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = _yarn_magnitude(factor) - 1
        attention = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    if attention is not None:
        # llama.cpp multiplies this by YaRN's usual factor.
        keys[_ATTENTION_KEY] = attention / _yarn_magnitude(factor)
    return keys


def _describe_longrope(
    rope: dict[str, Any], factor: float, may_be_fixed: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    short, long = (
        torch.tensor(rope[name], dtype=torch.float32, device="cpu")
        for name in ("short_factor", "long_factor")
    )
    attention = rope.get("attention_factor")
    if attention is None:
        attention = math.sqrt(1 + math.log(max(factor, 1), rope[_ORIGINAL]))
    if may_be_fixed and attention == 1 and torch.equal(short, long):
        return {}, {_FIXED: short}
    keys = {
        "rope.scaling.type": "longrope",
        _ORIGINAL_KEY: rope[_ORIGINAL],
        _ATTENTION_KEY: float(attention),
    }
    return keys, {_SHORT: short, _LONG: long}


def describe_rope(
    config: Any, architecture: Architecture, head_size: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Metadata, with keys that lack the architecture's name, and tensors."""
    rope, keys = config.rope_parameters, {}
    if architecture.name == "gemma3":
        rope, local = rope["full_attention"], rope["sliding_attention"]
        if local["rope_type"] != "default":
            raise ValueError("a gemma3 GGUF cannot state rope scaling for its sliding layers")
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    kind = rope["rope_type"]
    if kind not in ("default", *architecture.rope_types):
        raise ValueError(f"a {architecture.name} GGUF cannot state {kind!r} rope scaling")
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    if size != head_size and architecture.name != "phi3":
        raise ValueError(f"a {architecture.name} GGUF cannot state a partial_rotary_factor")
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    if kind == "default":
        return keys, {}
    if kind == "llama3":
        return keys, {_FIXED: _llama3_factors(rope, size)}
    factor = float(rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL])
    if kind == "linear":
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": factor}, {}
    if kind == "yarn":
        return keys | _describe_yarn(rope, factor), {}
    scaling, tensors = _describe_longrope(rope, factor, "llama3" in architecture.rope_types)
    return keys | scaling, tensors
