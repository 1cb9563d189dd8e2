"""The parts of a config that architectures share, each as a file states it and back."""

import copy
from dataclasses import dataclass
from typing import Any

from ..._gguf import GgufError, GgufFile, Metadata

TOKEN_TABLE, HEAD = "token_embd.weight", "output.weight"
WINDOW_KEY = "attention.sliding_window"
_WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"


class Trait:
    """A part of a transformers config. Its keys lack the architecture's name before them."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        """Config attributes. `config` has only those of the traits before this one."""
        return {}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        """Metadata, and float32 tensors by their names. Raises ValueError if no file can say it."""
        return {}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        """The attributes that the file decides even when the caller gives a config."""
        return {}


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _longest_side(file: GgufFile) -> int:
    """No true size exceeds it, which keeps a false one from being allocated."""
    return max((max(t.shape, default=1) for t in file.tensors.values() if t.nbytes), default=1)


class Dimensions(Trait):
    """The depth, the widths and the heads."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        table = self.fit(file, keys, config)
        layers = keys.count("block_count")
        held = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
        if layers > len(held):
            raise GgufError(
                f"{keys.name('block_count')} is {layers}, but it has tensors for {len(held)} layers"
            )
        longest = _longest_side(file)
        hidden = keys.count("embedding_length", most=longest)
        heads = keys.count("attention.head_count", most=longest)
        shared = keys.count("attention.head_count_kv", heads, most=heads)
        if heads % shared:
            name = keys.name("attention.head_count_kv")
            raise GgufError(f"{name} is {shared}, which does not divide its {heads} heads")
        return {
            **table,
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": shared,
            "head_dim": keys.count("attention.key_length", max(1, hidden // heads), most=longest),
            "max_position_embeddings": keys.count("context_length"),
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        }

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size(config),
            "attention.value_length": head_size(config),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if TOKEN_TABLE not in file.tensors:
            raise GgufError(f"it lacks the tensor {TOKEN_TABLE}")
        table = file.tensors[TOKEN_TABLE]
        if len(table.shape) != 2 or not table.nbytes:
            raise GgufError(f"{TOKEN_TABLE} should be a matrix, but has shape {list(table.shape)}")
        return {"vocab_size": table.shape[0], "tie_word_embeddings": HEAD not in file.tensors}


@dataclass(frozen=True)
class Size(Trait):
    """A side of some tensor."""

    attribute: str
    key: str

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {self.attribute: keys.count(self.key, most=_longest_side(file))}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {self.key: getattr(config, self.attribute)}


@dataclass(frozen=True)
class Experts(Trait):
    # Configs differ in what they call the count.
    attribute: str

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        count = keys.count("expert_count", most=_longest_side(file))
        chosen = keys.count("expert_used_count", most=count)
        return {self.attribute: count, "num_experts_per_tok": chosen}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        count = getattr(config, self.attribute)
        return {"expert_count": count, "expert_used_count": config.num_experts_per_tok}


@dataclass(frozen=True)
class HasTensor(Trait):
    """An attribute that is true if the file has this tensor."""

    attribute: str
    name: str

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {self.attribute: self.name in file.tensors}


class Required(Trait):
    """What llama.cpp needs of a model that is saved: values, or functions of the config."""

    def __init__(self, **values: Any) -> None:
        self._values = values

    def values(self, config: Any) -> dict[str, Any]:
        return {n: v(config) if callable(v) else copy.copy(v) for n, v in self._values.items()}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        for name, value in self.values(config).items():
            if (own := getattr(config, name, value)) != value:
                raise ValueError(
                    f"a {architecture} GGUF implies {name}={value!r}, but this model has {own!r}"
                )
        return {}


class Implied(Required):
    """What no file states and llama.cpp builds in, so that a loaded model gets it too."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return self.values(config)


class Window(Trait):
    """A sliding window on every layer, or on none."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        return {"sliding_window": keys.count(WINDOW_KEY, 0, least=0) or None}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {WINDOW_KEY: config.sliding_window} if config.sliding_window else {}


def _sliding_layers(layers: int, period: int) -> list[bool]:
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


@dataclass(frozen=True)
class PeriodicWindow(Trait):
    """A sliding window, with one layer in `period` seeing everything unless the file differs."""

    period: int
    is_required: bool = False

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        window = keys.count(WINDOW_KEY, None if self.is_required else 0, least=0)
        layers = config.num_hidden_layers
        if isinstance(keys.peek(_WINDOW_PATTERN_KEY), list):
            slides = keys.items(_WINDOW_PATTERN_KEY, bool, layers)
        else:
            slides = _sliding_layers(layers, keys.count(_WINDOW_PATTERN_KEY, self.period, least=0))
        kinds = ["sliding_attention" if window and s else "full_attention" for s in slides]
        # These models build the sliding mask even if no layer uses it.
        return {"sliding_window": window or config.max_position_embeddings, "layer_types": kinds}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        slides = [kind != "full_attention" for kind in config.layer_types or ()]
        if slides == _sliding_layers(len(slides), self.period):
            return {WINDOW_KEY: config.sliding_window}
        # Older releases of llama.cpp read a period, but pass over a list.
        periods = (n for n in range(len(slides) + 1) if slides == _sliding_layers(len(slides), n))
        return {WINDOW_KEY: config.sliding_window, _WINDOW_PATTERN_KEY: next(periods, slides)}


FEED_FORWARD = Size("intermediate_size", "feed_forward_length")
SILU = Implied(hidden_act="silu")
NO_ATTENTION_BIAS = Implied(attention_bias=False)
SQUARE_QUERY = Required(head_dim=lambda config: config.hidden_size // config.num_attention_heads)
# What most rows start with.
DECODER = (Dimensions(), FEED_FORWARD, SILU)
