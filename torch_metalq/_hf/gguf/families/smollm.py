"""SmolLM3: a Llama in which every fourth layer has no rotary embeddings."""

from typing import Any

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import Rope
from ..traits import DECODER, QKV_BIAS_ON_LOADING, Implied, Trait, Unchecked, periodic
from .llama import permute_heads

_PATTERN_KEY = "attention.rope_pattern"
_PERIOD = 4


class _RotatingLayers(Trait):
    """The converter states them, but llama.cpp always takes the usual ones."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        layers, rotates = config.num_hidden_layers, periodic(config.num_hidden_layers, _PERIOD)
        if _PATTERN_KEY in keys:
            rotates = keys.items(_PATTERN_KEY, bool, layers)
        # Despite its name, 1 stands for a layer that has them.
        return {"no_rope_layers": list(map(int, rotates))}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        usual = periodic(config.num_hidden_layers, _PERIOD)
        if list(map(bool, config.no_rope_layers[: len(usual)])) != usual:
            raise ValueError(
                f"a {architecture} GGUF implies that every fourth layer has no rotary embeddings, "
                f"but this model has no_rope_layers={config.no_rope_layers}"
            )
        return {_PATTERN_KEY: usual}


ROWS = (
    Architecture(
        "smollm3",
        "smollm3",
        (
            *DECODER,
            *QKV_BIAS_ON_LOADING,
            Implied(mlp_bias=False),
            Rope(),
            _RotatingLayers(),
            Unchecked("no_rope_layer_interval"),
        ),
        adjust=permute_heads,
    ),
)
