"""Ministral 3, and the text model of Mistral Small 3."""

from dataclasses import dataclass
from typing import Any

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import ORIGINAL, ORIGINAL_KEY, Rope, original_context
from ..traits import DECODER
from .llama import permute_heads

_BETA, _BETA_KEY = "llama_4_scaling_beta", "attention.temperature_scale"


@dataclass(frozen=True)
class _RopeWithTemperature(Rope):
    """Queries grow with the logarithm of how many original contexts lie before them."""

    mscale_unit: float | None = 1.0

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        rope = super().read(file, keys, config)["rope_parameters"]
        beta = keys.number(_BETA_KEY, 0.0, may_be_zero=True)
        return {"rope_parameters": {ORIGINAL: original_context(keys), **rope, _BETA: beta}}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        keys, rope = super().describe(config, architecture), config.rope_parameters
        if not rope.get(_BETA):
            return keys
        return keys | {_BETA_KEY: float(rope[_BETA]), ORIGINAL_KEY: rope[ORIGINAL]}


ROWS = (
    Architecture(
        "mistral3", "ministral3", (*DECODER, _RopeWithTemperature()), adjust=permute_heads
    ),
)
