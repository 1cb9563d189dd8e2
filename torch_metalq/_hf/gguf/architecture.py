"""What a row of `families` holds, and how it turns a file into a config and back."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from ..._gguf import GgufError, GgufFile, Metadata
from ..assembly import empty_packed_model
from .splitting import Splitting
from .traits import WINDOW_KEY, Trait
from .weights import Placement

_KIND = re.compile(r"[._](weight|bias)$")
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_GGUF_IDS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# Tensors are named by the gguf package's table, as the converter names them. It lacks this one.
_FUSED_EXPERTS = {"mlp.experts.gate_up_proj": "ffn_gate_up_exps"}


@dataclass(frozen=True)
class Architecture:
    # `general.architecture`, which the gguf package must know.
    name: str
    model_type: str
    # The config's parts, in the order in which they are read and written.
    traits: Sequence[Trait]
    # Tells apart the rows that share a name. The first that applies is taken, else the one without.
    applies: Callable[[GgufFile], bool] | None = None

    # By their path in a layer, tensors' names that the gguf package lacks or has otherwise.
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
        names = gguf.get_tensor_name_map(_GGUF_IDS[self.name], config.num_hidden_layers)
        parameters = empty_packed_model(config, {}, torch.float32).named_parameters()
        placed = (self._place(key, tuple(p.shape), names) for key, p in parameters)
        return [_with_gate_and_up_apart(self.adjust(each, config), held) for each in placed]

    def _place(self, key: str, shape: tuple[int, ...], names: gguf.TensorNameMap) -> Placement:
        path, kind = _KIND.sub("", key), "bias" if key.endswith("bias") else "weight"
        stem, own = names.get_name(path), {**_FUSED_EXPERTS, **self.tensor_names}
        if (found := _IN_A_LAYER.fullmatch(path)) and found[2] in own:
            stem = f"blk.{found[1]}.{own[found[2]]}"
        if stem is None:
            raise ValueError(f"a {self.name} GGUF has no place for {key}")
        is_packable = kind == "weight" and len(shape) > 1 and "ffn_gate_inp" not in stem
        return Placement(key, (f"{stem}.{kind}",), shape, is_packable)


def _switches_a_window_on(config: Any) -> bool:
    is_on = getattr(config, "use_sliding_window", False) and getattr(config, "sliding_window", None)
    return bool(is_on) and set(getattr(config, "layer_types", None) or ()) != {"full_attention"}


def _with_gate_and_up_apart(placement: Placement, held: Container[str]) -> Placement:
    """Most files have a tensor for the experts' gates, and another for their up projections."""
    name = placement.names[0]
    if ".ffn_gate_up_exps." not in name or (name in held and not placement.is_interleaved):
        return placement
    return replace(placement, names=tuple(name.replace("gate_up", p) for p in ("gate", "up")))
