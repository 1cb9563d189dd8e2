"""What a row of `families` holds, and how it turns a file into a config and back."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from ..._gguf import GgufError, GgufFile, Metadata
from ..assembly import empty_packed_model
from .leftovers import (
    WatchedConfig,
    check_unasked_fields,
    check_unstated_window,
    warn_of_unread_keys,
)
from .splitting import Splitting
from .traits import WINDOW_KEY, Direction, Trait
from .variants import as_held
from .weights import Placement, layer_of

_KIND = re.compile(r"[._](weight|bias)$")
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_OPTIONAL = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.bias")
_GGUF_IDS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# Tensors are named by the gguf package's table, as the converter names them. It lacks this one.
_FUSED_EXPERTS = {"mlp.experts.gate_up_proj": "ffn_gate_up_exps"}
# The defaults of a config's class may lie outside a file's vocabulary.
_NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


@dataclass(frozen=True)
class Architecture:
    # `general.architecture`, which the gguf package must know.
    name: str
    model_type: str
    # The config's parts, in the order in which they are read and written.
    traits: Sequence[Trait]
    # Tells apart the rows that share a name. The first that applies is taken, else the one without.
    applies: Callable[[GgufFile], bool] | None = None
    # Tells apart by a config the rows that share a model type. One of them goes without.
    suits: Callable[[Any], bool] | None = None
    # The fields of the config that may differ between kinds of layer.
    per_layer: Sequence[str] = ()
    # From a model's config, that of the causal language model which runs its text. If that is of
    # another type, its `stands_for` names this one.
    as_built: Callable[[Any], Any] = lambda config: config.get_text_config()

    # By their path in a layer, or else in the model, tensors' names that the gguf package lacks or
    # has otherwise.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Given the config too, corrects how a parameter lies in the file.
    adjust: Callable[[Placement, Any], Placement] = lambda placement, config: placement
    # Given the config too, whether a file may have this tensor though nothing reads it.
    is_spare: Callable[[str, Any], bool] = lambda name, config: False
    # llama.cpp wants `output.weight` even if it repeats the token table.
    needs_head: bool = False

    # The values of `tokenizer.ggml.pre` that came with it. Any architecture's file may have them.
    splittings: Sequence[Splitting] = ()
    # Its value of `tokenizer.ggml.model` for SentencePiece's symbols, joined by listed merges.
    merging_tokenizer: str | None = None
    # Values of `tokenizer.ggml.pre` which the converter writes in error, and the true ones.
    mistaken_splittings: Mapping[str, str] = field(default_factory=dict)
    # Whether a SentencePiece marker takes the white space after it, which no file records.
    swallows_space: Callable[[str], bool] = lambda token: False
    # Whether a file with this `general.name` has its markers, under whatever architecture.
    claims_tokenizer: Callable[[str], bool] = lambda title: False

    @property
    def _all_traits(self) -> tuple[Trait, ...]:
        """With the one that llama.cpp and transformers both give to every architecture."""
        return (*self.traits, Direction())

    def read_config(self, file: GgufFile) -> Any:
        keys = Metadata(file.metadata, self.name)
        found = SimpleNamespace(**_NO_TOKEN_IDS)
        for trait in self._all_traits:
            vars(found).update(trait.read(file, keys, found))
        warn_of_unread_keys(file, keys)
        try:
            config = self.as_built(AutoConfig.for_model(self.model_type, **vars(found)))
        except (StrictDataclassError, ValueError) as error:
            cause = error.__cause__ or error
            raise GgufError(f"transformers refuses the model that it describes: {cause}") from error
        # Some classes put their own in place of None.
        config.update(_NO_TOKEN_IDS)
        return config

    def fit_config(self, config: Any, file: GgufFile) -> None:
        """Give a caller's config what only the file can know."""
        for trait in self._all_traits:
            config.update(trait.fit(file, Metadata(file.metadata, self.name), config))

    def describe_config(self, config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its metadata, and what GGUF keeps of it as tensors."""
        if varied := sorted(set(config.per_layer_attributes or ()) - set(self.per_layer)):
            raise ValueError(f"a {self.name} GGUF cannot state a per_layer_config of {varied[0]}")
        stated: dict[str, Any] = {}
        watched = WatchedConfig(config)
        for trait in self._all_traits:
            stated.update(trait.describe(watched, self.name))
        if WINDOW_KEY not in stated:
            check_unstated_window(config, self.name)
        check_unasked_fields(config, watched, self.name)
        tensors = {name: value for name, value in stated.items() if isinstance(value, Tensor)}
        return {f"{self.name}.{k}": v for k, v in stated.items() if k not in tensors}, tensors

    def spare_tensors(self, file: GgufFile, config: Any) -> set[str]:
        """With those of the layers that predict further tokens, which only a drafter runs."""
        keys = Metadata(file.metadata, self.name)
        end = keys.count("block_count", 0, least=0)
        drafting = range(end - keys.count("nextn_predict_layers", 0, least=0), end)
        return {
            name
            for name in file.tensors
            if self.is_spare(name, config)
            or ((layer := layer_of(name)) is not None and layer in drafting)
        }

    def placements(self, config: Any, held: Container[str] | None = None) -> list[Placement]:
        """One for each stored tensor, a tied head excepted. `held` names a given file's tensors."""
        names = gguf.get_tensor_name_map(_GGUF_IDS[self.name], config.num_hidden_layers)
        model = empty_packed_model(config, {}, torch.float32)
        state = model.state_dict()
        tensors = chain(model.named_parameters(), model.named_buffers())
        placed = (self._place(key, tuple(t.shape), names) for key, t in tensors if key in state)
        return [as_held(self.adjust(each, config), config, held) for each in placed]

    def _place(self, key: str, shape: tuple[int, ...], names: gguf.TensorNameMap) -> Placement:
        path, kind = _KIND.sub("", key), "bias" if key.endswith("bias") else "weight"
        stem, own = names.get_name(path), {**_FUSED_EXPERTS, **self.tensor_names}
        if (found := _IN_A_LAYER.fullmatch(path)) and found[2] in own:
            stem = f"blk.{found[1]}.{own[found[2]]}"
        stem = own.get(path, stem)
        if stem is None:
            raise ValueError(f"a {self.name} GGUF has no place for {key}")
        is_packable = kind == "weight" and len(shape) > 1 and "ffn_gate_inp" not in stem
        name = f"{stem}.{kind}"
        return Placement(key, (name,), shape, is_packable, is_optional=bool(_OPTIONAL.match(name)))
