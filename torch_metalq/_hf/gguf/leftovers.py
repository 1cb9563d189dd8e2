"""What no trait asked for, in a file's metadata or in a config, must be known to be harmless."""

import dataclasses
import warnings
from fnmatch import fnmatchcase
from typing import Any

from transformers import PreTrainedConfig

from ..._base.text import format_names
from ..._gguf import GgufError, GgufFile, Metadata, quote

_HARMLESS_KEYS = (
    # The tensors' shapes say as much.
    "vocab_size",
    "*feed_forward_length",
    "tensor_data_layout",
    # For pooled embeddings, ranking and images, which the logits of a text do not depend on.
    "pooling_type",
    "embedding_length_out",
    "classifier.*",
    "deepstack_mapping",
    # The converter writes these for parts that the model does not have.
    "ssm.*",
    "attention.layer_norm_epsilon",
    "expert_group_used_count",
    # Asked for under the kinds of scaling that use them.
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_*",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
)
# Harmless with this value alone.
_NEUTRAL_KEYS = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "attention.sliding_window": 0,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism.hadamard."

_HARMLESS_FIELDS = (
    # Only training feels these.
    "initializer_range",
    "*_dropout",
    "*_pdrop",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "pretraining_tp",
    # What a call returns.
    "use_cache",
    "output_router_logits",
    # Taken from the tokenizer and the weights.
    "*_token_id",
    "tie_word_embeddings",
    # Left to `check_unstated_window`.
    "sliding_window",
    "layer_types",
    "use_sliding_window",
    "max_window_layers",
)


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def check_weights_are_plain(file: GgufFile) -> None:
    """The one change to a model's maths that llama.cpp reads outside the architecture's keys."""
    for key, value in file.metadata.items():
        if key.startswith(_ROTATED_WEIGHTS) and value:
            raise GgufError(
                f"{quote(key)} says that its weights are rotated, and nothing here rotates their "
                "inputs to match"
            )


def warn_of_unread_keys(file: GgufFile, keys: Metadata) -> None:
    """Not an error: llama.cpp runs such a file, though a later release may give them a meaning."""
    unread = [
        quote(keys.name(key))
        for key, value in keys.unread().items()
        if not _is_among(key, _HARMLESS_KEYS) and value != _NEUTRAL_KEYS.get(key)
    ]
    if unread:
        warnings.warn(
            f"{file.path}: nothing is known of what {format_names(unread, most=8)} should do to a "
            f"{keys.prefix} model, so it runs without; its answers may be wrong",
            RuntimeWarning,
            stacklevel=5,
        )


class WatchedConfig:
    """Stands for a config, and notes which attributes are asked for."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._asked: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self._asked.update((name, self._config.attribute_map.get(name, name)))
        return getattr(self._config, name)

    def of_layers(self, kind: str) -> "WatchedConfig":
        """The config as the layers of this type see it. What they ask for is noted here."""
        view = WatchedConfig(self._config.per_layer_config[kind])
        view._asked = self._asked
        return view

    def unasked_fields(self) -> list[str]:
        """Those of the model's own class that may change its maths."""
        passed = self._asked | _fields(PreTrainedConfig)
        names = sorted(_fields(type(self._config)) - passed)
        return [name for name in names if not _is_among(name, _HARMLESS_FIELDS)]


def _fields(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def check_unasked_fields(config: Any, watched: WatchedConfig, architecture: str) -> None:
    """A model that is loaded from the file will have their defaults."""
    defaults = type(config)()
    for name in watched.unasked_fields():
        if (value := getattr(config, name)) != getattr(defaults, name):
            raise ValueError(f"a {architecture} GGUF cannot state {name}={value!r}")


def check_unstated_window(config: Any, architecture: str) -> None:
    """For a file that states no window."""
    own = _fields(type(config))
    kinds = set(getattr(config, "layer_types", None) or ())
    if "layer_types" in own and kinds == {"full_attention"}:
        return
    for name in ("sliding_window", "attention_chunk_size"):
        if not (size := getattr(config, name, None)):
            continue
        if name in own:
            raise ValueError(f"a {architecture} GGUF cannot state a sliding window")
        if size < config.max_position_embeddings and kinds != {"full_attention"}:
            warnings.warn(
                f"a {architecture} GGUF cannot state {name}={size}, which this model's attention "
                "ignores but transformers' cache obeys",
                RuntimeWarning,
                stacklevel=4,
            )
