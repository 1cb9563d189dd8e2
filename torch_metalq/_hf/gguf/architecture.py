"""What a row of `families` holds, and how it turns a file into a config and back."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from ..._gguf import GgufError, GgufFile, Metadata
from ..assembly import empty_packed_model
from .traits import WINDOW_KEY, Trait
from .vocabulary import Splitting
from .weights import Placement

# A parameter's layer if it has one, its path from there, and its kind.
_PARAMETER = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+?)(?:[._](weight|bias))?")
_TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


@dataclass(frozen=True)
class Architecture:
    # `general.architecture`.
    name: str
    model_type: str
    # The config's parts, in the order in which they are read and written.
    traits: Sequence[Trait]
    # Tells apart the rows that share a name. The first that applies is taken, else the one without.
    applies: Callable[[GgufFile], bool] | None = None

    # Tensors' names that `_TENSOR_NAMES` lacks, or has otherwise.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Given the config too, corrects how a parameter lies in the file.
    adjust: Callable[[Placement, Any], Placement] = lambda placement, config: placement
    # llama.cpp wants `output.weight` even if it repeats the token table.
    needs_head: bool = False

    # The values of `tokenizer.ggml.pre` that came with it. Any architecture's file may have them.
    splittings: Sequence[Splitting] = ()
    # Values of that key which the converter writes in error, and the true ones.
    mistaken_splittings: Mapping[str, str] = field(default_factory=dict)
    # Whether a SentencePiece marker takes the white space after it, which no file records.
    swallows_space: Callable[[str], bool] = lambda token: False

    def read_config(self, file: GgufFile) -> Any:
        keys = Metadata(file.metadata, self.name)
        # The defaults of a config's class may lie outside this vocabulary.
        found = SimpleNamespace(bos_token_id=None, eos_token_id=None, pad_token_id=None)
        for trait in self.traits:
            vars(found).update(trait.read(file, keys, found))
        try:
            return AutoConfig.for_model(self.model_type, **vars(found))
        except (StrictDataclassError, ValueError) as error:
            cause = error.__cause__ or error
            raise GgufError(f"transformers refuses the model that it describes: {cause}") from error

    def fit_config(self, config: Any, file: GgufFile) -> None:
        """Give a caller's config what only the file can know."""
        for trait in self.traits:
            config.update(trait.fit(file, Metadata(file.metadata, self.name), config))

    def describe_config(self, config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its metadata, and what GGUF keeps of it as tensors."""
        stated: dict[str, Any] = {}
        for trait in self.traits:
            stated.update(trait.describe(config, self.name))
        if WINDOW_KEY not in stated and _switches_a_window_on(config):
            raise ValueError(f"a {self.name} GGUF cannot state a sliding window")
        tensors = {name: value for name, value in stated.items() if isinstance(value, Tensor)}
        return {f"{self.name}.{k}": v for k, v in stated.items() if k not in tensors}, tensors

    def placements(self, config: Any, held: Container[str] = ()) -> list[Placement]:
        """One for each parameter, a tied head excepted. `held` names a given file's tensors."""
        parameters = empty_packed_model(config, {}, torch.float32).named_parameters()
        whole = (self.adjust(self._place(key, tuple(p.shape)), config) for key, p in parameters)
        return [_with_gate_and_up_apart(placement, held) for placement in whole]

    def _place(self, key: str, shape: tuple[int, ...]) -> Placement:
        found = _PARAMETER.fullmatch(key)
        if not found or not (stem := self.tensor_names.get(found[2], _TENSOR_NAMES.get(found[2]))):
            raise ValueError(f"a {self.name} GGUF has no place for {key}")
        block, kind = f"blk.{found[1]}." if found[1] else "", found[3] or "weight"
        is_packable = kind == "weight" and len(shape) > 1 and not stem.startswith("ffn_gate_inp")
        return Placement(key, (f"{block}{stem}.{kind}",), shape, is_packable)


def _switches_a_window_on(config: Any) -> bool:
    is_on = getattr(config, "use_sliding_window", False) and getattr(config, "sliding_window", None)
    return bool(is_on) and set(getattr(config, "layer_types", None) or ()) != {"full_attention"}


def _with_gate_and_up_apart(placement: Placement, held: Container[str]) -> Placement:
    """Most files have a tensor for the experts' gates, and another for their up projections."""
    name = placement.names[0]
    if ".ffn_gate_up_exps." not in name or (name in held and not placement.is_interleaved):
        return placement
    return replace(placement, names=tuple(name.replace("gate_up", p) for p in ("gate", "up")))
