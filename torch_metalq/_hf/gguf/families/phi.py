"""Phi, whose projections are fused in the model and in the file alike."""

from typing import Any

from ...._gguf import GgufFile, Metadata
from ..architecture import Architecture
from ..rope import ORIGINAL, ORIGINAL_KEY, Rope, original_context
from ..traits import DECODER, SQUARE_QUERY, Window


class _PhiRope(Rope):
    """The config repeats the context length of training outside `rope_parameters`."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        rope = super().read(file, keys, config)["rope_parameters"]
        original = rope.get(ORIGINAL) or original_context(keys)
        return {"rope_parameters": rope, ORIGINAL: original}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {ORIGINAL_KEY: getattr(config, ORIGINAL), **super().describe(config, architecture)}


ROWS = (
    Architecture(
        "phi3",
        "phi3",
        (*DECODER, SQUARE_QUERY, Window(), _PhiRope(scalings=("longrope",), may_be_partial=True)),
        swallows_space=lambda token: token not in ("<unk>", "<s>", "<|endoftext|>"),
        # It is also published as a Llama, and llama.cpp knows it by its name.
        claims_tokenizer=lambda title: any(name in title.lower() for name in ("phi-3", "phi3")),
    ),
)
