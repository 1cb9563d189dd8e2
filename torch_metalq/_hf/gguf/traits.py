"""The parts of a config that architectures share, each as a file states it and back."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from ..._gguf import GgufError, GgufFile, Metadata, quote

TOKEN_TABLE, HEAD = "token_embd.weight", "output.weight"
WINDOW_KEY = "attention.sliding_window"
WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"
_CAUSAL_KEY = "attention.causal"


class Trait:
    """A part of a transformers config. Its keys lack the architecture's name before them."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        """Config attributes. `config` has only those of the traits before this one."""
        return self.fit(file, keys, config)

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        """Metadata, and float32 tensors by their names. Raises ValueError if no file can say it."""
        return {}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        """The attributes that the file decides even when the caller gives a config."""
        return {}


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def longest_side(file: GgufFile) -> int:
    """No true size exceeds it, which keeps a false one from being allocated."""
    return max((max(t.shape, default=1) for t in file.tensors.values() if t.nbytes), default=1)


def _width(file: GgufFile, name: str) -> int:
    """Of a tensor's rows, or 0 if the file lacks it."""
    shape = file.tensors[name].shape if name in file.tensors else ()
    return shape[-1] if shape and file.tensors[name].nbytes else 0


def check_same(keys: Metadata, key: str, value: object, other: str) -> None:
    """For a key that llama.cpp reads apart from `other`, where transformers has one field."""
    if key in keys and keys.peek(key) != value:
        raise GgufError(
            f"{keys.name(key)} is {quote(keys.peek(key))}, but transformers needs it to equal "
            f"{other}, which is {value}"
        )


def layer_counts(
    keys: Metadata, key: str, layers: int, default: int | None = None, *, most: int
) -> list[int]:
    """A count that is stated once, or for each layer."""
    if not isinstance(keys.peek(key), list):
        return [keys.count(key, default, most=most)] * layers
    listed = keys.items(key, int, keys.count("block_count"))[:layers]
    return [Metadata({keys.name(key): each}, keys.prefix).count(key, most=most) for each in listed]


class Dimensions(Trait):
    """The depth, the widths and the heads."""

    epsilon_field = "rms_norm_eps"

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        table = self.fit(file, keys, config)
        layers = keys.count("block_count")
        # It includes any layers that predict further tokens.
        layers -= keys.count("nextn_predict_layers", 0, least=0, most=layers - 1)
        held = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
        if "0" not in held and keys.peek("nextn_predict_layers"):
            raise GgufError(
                "it holds only a model's layers that predict further tokens; give the model's main "
                "file"
            )
        if layers > len(held):
            raise GgufError(
                f"{keys.name('block_count')} is {layers}, but it has tensors for {len(held)} layers"
            )
        longest = longest_side(file)
        hidden = keys.count("embedding_length", most=longest)
        heads = keys.layer_count("attention.head_count", most=longest)
        shared = self.key_heads(keys, heads)
        if heads % shared:
            name = keys.name("attention.head_count_kv")
            raise GgufError(f"{name} is {shared}, which does not divide its {heads} heads")
        return {
            **table,
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": shared,
            "head_dim": self.head_dim(file, keys, hidden, heads),
            "max_position_embeddings": keys.count("context_length"),
            self.epsilon_field: self.epsilon(keys),
        }

    def head_dim(self, file: GgufFile, keys: Metadata, hidden: int, heads: int) -> int:
        usual = (_width(file, "blk.0.attn_output.weight") or hidden) // heads
        size = keys.count("attention.key_length", max(1, usual), most=longest_side(file))
        check_same(keys, "attention.value_length", size, "the keys' length")
        return size

    def epsilon(self, keys: Metadata) -> float:
        return keys.number("attention.layer_norm_rms_epsilon", may_be_zero=True)

    def key_heads(self, keys: Metadata, heads: int) -> int:
        return keys.layer_count("attention.head_count_kv", heads, most=heads)

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", 0),
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_size(config),
            "attention.value_length": head_size(config),
            "attention.layer_norm_rms_epsilon": float(getattr(config, self.epsilon_field)),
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
    """The width of a tensor's rows, which stands in for a key that is missing or zero."""

    attribute: str
    key: str
    tensor: str

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        stated = keys.layer_count(self.key, 0, least=0, most=longest_side(file))
        if not (size := stated or _width(file, self.tensor)):
            raise GgufError(f"it lacks both {keys.name(self.key)} and the tensor {self.tensor}")
        return {self.attribute: size}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {self.key: getattr(config, self.attribute)}


class UnusedFeedForward(Trait):
    """The width that a dense layer would have, in a model that has none."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        size = keys.layer_count("feed_forward_length", 0, least=0)
        return {"intermediate_size": size} if size else {}


@dataclass(frozen=True)
class Experts(Trait):
    # Configs differ in what they call the count, and the number that a token takes.
    attribute: str
    chosen: str = "num_experts_per_tok"

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        count = keys.count("expert_count", most=longest_side(file))
        chosen = keys.layer_count("expert_used_count", most=count)
        return {
            **self.fit(file, keys, config),
            self.attribute: count,
            self.chosen: chosen,
        }

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if (groups := keys.count("expert_group_count", 0, least=0)) > 1:
            raise GgufError(
                f"{keys.name('expert_group_count')} is {groups}, but this model's router in "
                "transformers cannot choose experts by group"
            )
        return {}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        count = getattr(config, self.attribute)
        return {"expert_count": count, "expert_used_count": getattr(config, self.chosen)}


@dataclass(frozen=True)
class Unchecked(Trait):
    """A field that may have any value on saving, though no key states it."""

    attribute: str

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        # Only a field that no trait asks for must have its default.
        getattr(config, self.attribute)
        return {}


@dataclass(frozen=True)
class Biases(Unchecked):
    """True if any layer has a bias for any of these tensors. Those that it lacks are zero."""

    stems: tuple[str, ...]

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        endings = tuple(f".{stem}.bias" for stem in self.stems)
        return {self.attribute: any(name.endswith(endings) for name in file.tensors)}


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


def periodic(layers: int, period: int) -> list[bool]:
    """False for the last of every `period` layers, and with 0 for none."""
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


def sliding_layers(keys: Metadata, layers: int, period: int) -> list[bool]:
    """One layer in `period` sees everything, unless the file differs."""
    if not isinstance(listed := keys.peek(WINDOW_PATTERN_KEY), list):
        return periodic(layers, keys.count(WINDOW_PATTERN_KEY, period, least=0))
    kind = int if int in map(type, listed) else bool
    return list(map(bool, keys.items(WINDOW_PATTERN_KEY, kind, layers)))


@dataclass(frozen=True)
class PeriodicWindow(Trait):
    """A sliding window, with one layer in `period` seeing everything unless the file differs."""

    period: int
    # For a file that states none. With None, it must.
    usual_window: int | None = 0
    # Whether the converter lists the layers even where they follow the period.
    is_listed: bool = False

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        window = keys.count(WINDOW_KEY, self.usual_window, least=0)
        slides = sliding_layers(keys, config.num_hidden_layers, self.period)
        kinds = ["sliding_attention" if window and s else "full_attention" for s in slides]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            check_same(keys, f"{key}_swa", config.head_dim, "the other layers' head size")
        # These models build the sliding mask even if no layer uses it.
        return {"sliding_window": window or config.max_position_embeddings, "layer_types": kinds}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        slides = [kind != "full_attention" for kind in config.layer_types or ()]
        if self.is_listed:
            return {WINDOW_KEY: config.sliding_window, WINDOW_PATTERN_KEY: slides}
        if slides == periodic(len(slides), self.period):
            return {WINDOW_KEY: config.sliding_window}
        # Older releases of llama.cpp read a period, but pass over a list.
        periods = (n for n in range(len(slides) + 1) if slides == periodic(len(slides), n))
        return {WINDOW_KEY: config.sliding_window, WINDOW_PATTERN_KEY: next(periods, slides)}


def _has_sliding_layers(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in kinds


class Direction(Trait):
    """Whether a token also sees those after it.

    With a window, llama.cpp lets it see all of them and transformers only the near ones.
    """

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if keys.flag(_CAUSAL_KEY, True):
            return {}
        if _has_sliding_layers(config):
            raise GgufError(
                f"{keys.name(_CAUSAL_KEY)} is false, which together with a sliding window means "
                "one thing to llama.cpp and another to transformers"
            )
        return {"is_causal": False}

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        is_decided = hasattr(config, "is_causal") or getattr(
            config, "use_bidirectional_attention", False
        )
        return {} if is_decided else self.read(file, keys, config)

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if getattr(config, "is_causal", True):
            return {}
        if _has_sliding_layers(config):
            raise ValueError(
                f"a {architecture} GGUF cannot state is_causal=False together with a sliding window"
            )
        return {_CAUSAL_KEY: False}


FEED_FORWARD = Size("intermediate_size", "feed_forward_length", "blk.0.ffn_down.weight")
EXPERT_TENSOR = "blk.0.ffn_down_exps.weight"
EXPERT_WIDTH = Size("moe_intermediate_size", "expert_feed_forward_length", EXPERT_TENSOR)
SHARED_EXPERT_WIDTH = Size(
    "shared_expert_intermediate_size",
    "expert_shared_feed_forward_length",
    "blk.0.ffn_down_shexp.weight",
)
SILU = Implied(hidden_act="silu")
QKV = ("attn_q", "attn_k", "attn_v", "attn_qkv")
ATTENTION_BIAS = Biases("attention_bias", (*QKV, "attn_output"))
# llama.cpp takes none for the output, where transformers has all four or none.
QKV_BIAS_ON_LOADING = (Biases("attention_bias", QKV), Required(attention_bias=False))
SQUARE_QUERY = Required(head_dim=lambda config: config.hidden_size // config.num_attention_heads)
# What most rows start with.
DECODER = (Dimensions(), FEED_FORWARD, SILU)
SPARSE_DECODER = (Dimensions(), replace(FEED_FORWARD, tensor=EXPERT_TENSOR), SILU)
