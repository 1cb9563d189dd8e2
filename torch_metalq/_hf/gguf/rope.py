"""Rotary embeddings: a config's `rope_parameters` from a file, and back.

Factors that a file holds as tensors become part of the config, so that they are saved with it.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._gguf import GgufError, GgufFile, Metadata, quote, shortest_float
from .traits import Trait, check_same, head_size

FIXED_FACTORS = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
FACTOR_TENSORS = (FIXED_FACTORS, _SHORT, _LONG)

ORIGINAL = "original_max_position_embeddings"
ORIGINAL_KEY = "rope.scaling.original_context_length"
ATTENTION_KEY = "rope.scaling.attn_factor"
LOCAL_BASE_KEY = "rope.freq_base_swa"
_YARN_ATTENTION_KEY = "rope.scaling.yarn_attn_factor"
_MSCALE_KEY = "rope.scaling.yarn_log_multiplier"
SECTIONS_KEY = "rope.dimension_sections"
_YARN_BETAS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Llama 3.1, 3.2 and 3.3 differ only in their factor.
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}


def original_context(keys: Metadata) -> int:
    return keys.count(ORIGINAL_KEY, 0, least=0) or keys.count("context_length")


def partial_rotary_factor(size: int, whole: int) -> float:
    share = size / whole
    # transformers truncates the product.
    return share if whole * share >= size else share + 1e-9


def _llama3_factors(rope: dict[str, Any], size: int) -> Tensor:
    """What each frequency is divided by."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2, device="cpu").double() / size)
    turns = rope[ORIGINAL] * frequencies / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    factors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return factors.float()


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
        ORIGINAL: original,
        "factor": max(context / original, 1.0),
        "attention_factor": attention,
    }


def fixed_scaling(factors: Tensor, context: int, attention: float) -> dict[str, Any]:
    """As the one kind of scaling in transformers that takes any factors and any magnitude."""
    return _longrope(factors, factors, context, context, attention)


def _describe_longrope(rope: dict[str, Any], factor: float, may_be_fixed: bool) -> dict[str, Any]:
    short, long = (
        torch.tensor(rope[name], dtype=torch.float32, device="cpu")
        for name in ("short_factor", "long_factor")
    )
    attention = rope.get("attention_factor")
    if attention is None:
        attention = math.sqrt(1 + math.log(max(factor, 1), rope[ORIGINAL]))
    if may_be_fixed and attention == 1 and torch.equal(short, long):
        return {FIXED_FACTORS: short}
    return {
        "rope.scaling.type": "longrope",
        ORIGINAL_KEY: rope[ORIGINAL],
        ATTENTION_KEY: float(attention),
        _SHORT: short,
        _LONG: long,
    }


def _yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _guess_yarn_magnitude(file: GgufFile, keys: Metadata, usual: float) -> float:
    """The converter writes two fields of a config to one key, which llama.cpp does not read.

    `attention_factor` is the whole magnitude, which YaRN never takes below 1. `attn_factor`, which
    transformers ignores, is a multiplier that serves to bring it back down.
    """
    stated = keys.number(_YARN_ATTENTION_KEY)
    taken = stated if stated >= 1 else usual
    if not math.isclose(stated, usual, rel_tol=1e-4):
        warnings.warn(
            f"{file.path}: {keys.name(_YARN_ATTENTION_KEY)} is {stated:.4g}, which may be the "
            f"model's attention_factor, or its attn_factor, which transformers ignores. The rotary "
            f"scale is taken to be {taken:.4g}, and llama.cpp's is {usual:.4g}; pass the model's "
            "`config` to settle it",
            RuntimeWarning,
            stacklevel=1,
        )
    return taken


def _read_yarn(file: GgufFile, keys: Metadata, factor: float, trait: "Rope") -> dict[str, Any]:
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        ORIGINAL: original_context(keys),
        "truncate": keys.flag("rope.scaling.yarn_truncate", trait.yarn_truncates),
    }
    rope |= {name: keys.number(key) for name, key in _YARN_BETAS.items() if keys.peek(key)}
    all_dim = 0.0
    if trait.mscale_unit and keys.peek(_MSCALE_KEY):
        all_dim = shortest_float(keys.number(_MSCALE_KEY) / trait.mscale_unit)
        rope |= {"mscale": trait.mscale(all_dim), "mscale_all_dim": all_dim}
    usual = trait.usual_magnitude(factor, all_dim)
    if ATTENTION_KEY in keys:
        rope["attention_factor"] = keys.number(ATTENTION_KEY) * usual
    elif keys.peek(_YARN_ATTENTION_KEY):
        rope["attention_factor"] = _guess_yarn_magnitude(file, keys, usual)
    return rope


def _describe_yarn(rope: dict[str, Any], factor: float, trait: "Rope") -> dict[str, Any]:
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        ORIGINAL_KEY: rope[ORIGINAL],
        "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
    }
    keys |= {key: float(rope[name]) for name, key in _YARN_BETAS.items() if rope.get(name)}
    attention = rope.get("attention_factor")
    if attention is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = _yarn_magnitude(factor) - 1
        attention = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    all_dim = 0.0
    if trait.mscale_unit and (all_dim := rope.get("mscale_all_dim") or 0.0):
        keys[_MSCALE_KEY] = trait.mscale_unit * all_dim
        attention = attention or _yarn_magnitude(factor)
    usual = trait.usual_magnitude(factor, all_dim)
    if attention is not None and not math.isclose(attention, usual, rel_tol=1e-7):
        # llama.cpp multiplies the two.
        keys[ATTENTION_KEY] = attention / usual
    return keys


def _read_scaling(
    file: GgufFile, keys: Metadata, theta: float, size: int, trait: "Rope"
) -> dict[str, Any]:
    context = keys.count("context_length")
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise GgufError(f"unknown rope scaling {quote(kind)} in {keys.name('rope.scaling.type')}")
    if kind == "yarn" and kind not in trait.scalings:
        name = keys.name("rope.scaling.type")
        raise GgufError(f"{name} is 'yarn', which transformers cannot apply to this model")
    # Early files have the second key. Zero means no scaling.
    stated = [key for key in ("rope.scaling.factor", "rope.scale_linear") if key in keys]
    is_scaled = stated and kind != "none" and keys.peek(stated[0])
    factor = keys.number(stated[0]) if is_scaled else 1.0
    # llama.cpp applies it under every kind of scaling, and under none.
    attention = keys.number(ATTENTION_KEY, 1.0)
    held = [name for name in FACTOR_TENSORS if name in file.tensors]
    if held and (kind == "yarn" or (held[0] == FIXED_FACTORS and len(held) > 1)):
        other = "YaRN" if kind == "yarn" else held[1]
        raise GgufError(f"transformers cannot apply {held[0]} together with {other}")

    if held == [FIXED_FACTORS]:
        factors = factor * _read_factors(file, FIXED_FACTORS, size)
        llama3 = {"rope_type": "llama3", "factor": shortest_float(float(factors.max()))}
        llama3 |= _LLAMA3_BAND
        usual = _llama3_factors(llama3 | {"rope_theta": theta}, size)
        if "llama3" in trait.scalings and attention == 1 and torch.allclose(factors, usual, 1e-5):
            return llama3
        return fixed_scaling(factors, context, attention)
    if held or kind == "longrope":
        short, long = (factor * _read_factors(file, name, size) for name in (_SHORT, _LONG))
        return _longrope(short, long, original_context(keys), context, attention)
    if kind == "yarn":
        return _read_yarn(file, keys, factor, trait)
    if attention != 1 or (factor != 1 and "linear" not in trait.scalings):
        return fixed_scaling(torch.full((size // 2,), factor, device="cpu"), context, attention)
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


@dataclass(frozen=True)
class Rope(Trait):
    # The kinds of scaling that both llama.cpp and transformers apply to the architecture.
    scalings: tuple[str, ...] = ("linear", "yarn")
    # Whether its code in transformers can rotate a part of each head.
    may_be_partial: bool = False
    # For a file that does not say whether YaRN's band is rounded to whole dimensions.
    yarn_truncates: bool = True
    # What a file multiplies YaRN's `mscale_all_dim` by, where llama.cpp reads that.
    mscale_unit: float | None = None

    def mscale(self, all_dim: float) -> float:
        """The one that llama.cpp assumes, given the `mscale_all_dim`."""
        return 1.0

    def usual_magnitude(self, factor: float, all_dim: float) -> float:
        """llama.cpp's for YaRN. `all_dim` is zero where a file does not state it."""
        mscale = self.mscale(all_dim) if all_dim else 1.0
        return _yarn_magnitude(factor, mscale) / _yarn_magnitude(factor, all_dim)

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        whole = head_size(config)
        size = keys.count("rope.dimension_count", whole, 2 if self.may_be_partial else whole, whole)
        if size % 2:
            raise GgufError(f"rotary embeddings need an even number of values a head, not {size}")
        theta = keys.number("rope.freq_base", 10_000.0)
        rope = {"rope_theta": theta, **_read_scaling(file, keys, theta, size, self)}
        if self.may_be_partial:
            rope["partial_rotary_factor"] = partial_rotary_factor(size, whole)
        return {"rope_parameters": rope}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        has_factors = any(name in file.tensors for name in FACTOR_TENSORS)
        is_unscaled = self.parameters(config).get("rope_type") == "default"
        return self.read(file, keys, config) if has_factors and is_unscaled else {}

    def parameters(self, config: Any) -> Any:
        """Those that the file's `rope` keys stand for."""
        return config.rope_parameters

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        rope, whole = self.parameters(config), head_size(config)
        kind, size = rope["rope_type"], int(whole * rope.get("partial_rotary_factor", 1))
        if kind not in ("default", *self.scalings):
            raise ValueError(f"a {architecture} GGUF cannot state {kind!r} rope scaling")
        if size != whole and not self.may_be_partial:
            raise ValueError(f"a {architecture} GGUF cannot state a partial_rotary_factor")
        keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
        if kind == "default":
            return keys
        if kind == "llama3":
            return keys | {FIXED_FACTORS: _llama3_factors(rope, size)}
        factor = float(rope.get("factor") or config.max_position_embeddings / rope[ORIGINAL])
        if kind == "linear":
            return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
        if kind == "yarn":
            return keys | _describe_yarn(rope, factor, self)
        return keys | _describe_longrope(rope, factor, "llama3" in self.scalings)


class OneRope(Rope):
    """llama.cpp lets the sliding layers have a base of their own."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        base = keys.peek("rope.freq_base") or found["rope_parameters"]["rope_theta"]
        check_same(keys, LOCAL_BASE_KEY, base, "the other layers' base")
        return found


class Sections(Trait):
    """How an image's three positions share out the frequencies. A text's are all the same."""

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if SECTIONS_KEY not in keys:
            return {}
        return {"mrope_section": keys.items(SECTIONS_KEY, int, 4)[:3]}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        sections = getattr(config, "mrope_section", None)
        return {SECTIONS_KEY: [*sections[:3], 0]} if sections else {}
