"""What the architectures with recurrent layers between their attention layers share."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._gguf import GgufError, GgufFile, Metadata, quote
from .traits import Dimensions, Trait, longest_side
from .weights import Placement, Transform

ATTENDING = "full_attention"
_KEY_HEADS = "attention.head_count_kv"
_HEADS, _INNER, _GROUPS = "ssm.time_step_rank", "ssm.inner_size", "ssm.group_count"
# By their path in a Mamba-2 mixer.
MAMBA_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt": "ssm_dt",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def counts_by_layer(keys: Metadata, key: str, default: int, most: int) -> list[int]:
    """A size that is zero in the layers that lack the part, and the same in all the others."""
    blocks = keys.count("block_count")
    layers = blocks - keys.count("nextn_predict_layers", 0, least=0)
    if not isinstance(keys.peek(key), list):
        return [keys.count(key, default, least=0, most=most)] * layers
    listed = keys.items(key, int, blocks)[:layers]
    if len(set(listed) - {0}) > 1 or not 0 <= min(listed) <= max(listed) <= most:
        raise GgufError(
            f"{keys.name(key)} should give every layer either 0 or one number up to {most}, but is "
            f"{quote(listed)}"
        )
    return listed


def divided(keys: Metadata, key: str, by: str, most: int) -> int:
    count, parts = keys.count(key, most=most), keys.count(by, most=most)
    if count % parts:
        raise GgufError(f"{keys.name(key)} is {count}, which is not a multiple of {keys.name(by)}")
    return count // parts


@dataclass(frozen=True)
class HybridDimensions(Dimensions):
    """A layer without attention is known by having no key heads."""

    # What `layer_types` calls such a layer.
    other_kind: str = "linear_attention"
    epsilon_field: str = "rms_norm_eps"

    def key_heads(self, keys: Metadata, heads: int) -> int:
        return max(counts_by_layer(keys, _KEY_HEADS, heads, heads)) or heads

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        found = super().read(file, keys, config)
        heads = found["num_attention_heads"]
        counts = counts_by_layer(keys, _KEY_HEADS, heads, heads)
        return {**found, "layer_types": [ATTENDING if n else self.other_kind for n in counts]}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        counts = [config.num_key_value_heads * (kind == ATTENDING) for kind in config.layer_types]
        return {**super().describe(config, architecture), _KEY_HEADS: counts}


@dataclass(frozen=True)
class Mamba(Trait):
    """Mamba-2's sizes. Each field is the config's name for one."""

    heads: str
    head_size: str
    groups: str
    state_size: str
    taps: str

    @property
    def _keys(self) -> dict[str, str]:
        return {
            self.heads: _HEADS,
            self.groups: _GROUPS,
            self.state_size: "ssm.state_size",
            self.taps: "ssm.conv_kernel",
        }

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        longest = longest_side(file)
        divided(keys, _HEADS, _GROUPS, longest)
        sizes = {name: keys.count(key, most=longest) for name, key in self._keys.items()}
        return {**sizes, self.head_size: divided(keys, _INNER, _HEADS, longest)}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if tuple(limit := config.time_step_limit or (0, math.inf)) != (0, math.inf):
            raise ValueError(f"a {architecture} GGUF cannot state time_step_limit={limit}")
        keys = {key: getattr(config, name) for name, key in self._keys.items()}
        return {**keys, _INNER: keys[_HEADS] * getattr(config, self.head_size)}


def as_filter(placement: Placement) -> Placement:
    """A short convolution's weight, which the model holds as `[channels, 1, taps]`."""
    channels, _, taps = placement.shape
    return replace(
        placement, shape=(channels, taps), model_shape=placement.shape, is_packable=False
    )


def without_suffix(placement: Placement) -> Placement:
    """A few tensors' names end in neither `.weight` nor `.bias`."""
    return replace(placement, names=(placement.names[0].removesuffix(".weight"),))


def as_decay(placement: Placement) -> Placement:
    """The model holds the logarithm of each head's rate of decay, and a file minus that rate."""
    placement = without_suffix(placement)

    def to_model(decay: Tensor) -> Tensor:
        if not (decay <= 0).all():
            raise GgufError(f"{placement.names[0]} should hold negative numbers")
        return (-decay).log()

    return replace(placement, transform=Transform(to_model, lambda logs: -logs.exp()))


def place_mamba(placement: Placement, groups: int) -> Placement:
    """For any parameter of a model that has Mamba-2 mixers."""
    shape = placement.shape
    match placement.names[0].split(".", 2)[-1]:
        case "ssm_conv1d.weight":
            return as_filter(placement)
        case "ssm_a.weight":
            return replace(as_decay(placement), shape=(*shape, 1), model_shape=shape)
        case "ssm_d.weight":
            return replace(without_suffix(placement), shape=(*shape, 1), model_shape=shape)
        case "ssm_norm.weight":
            return replace(placement, shape=(groups, shape[0] // groups), model_shape=shape)
    return placement
