"""What a row of `families` holds for a projector: llama.cpp's second file, with a vision tower."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from ..._gguf import GgufError, GgufFile, Metadata
from ..assembly import empty_packed_model
from .traits import longest_side
from .weights import Placement

ARCHITECTURE, VISION_KEYS = "clip", "clip.vision"
# A file that also has an audio encoder states its kind under the first.
KIND_KEYS = (f"{VISION_KEYS}.projector_type", "clip.projector_type")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def key_in_whole(key: str) -> str:
    """From a key of the language model alone."""
    return re.sub(r"^model\.", "model.language_model.", key)


class Projector:
    # Its kind, and the key under which llama.cpp's converter states that.
    name: ClassVar[str]
    kind_key: ClassVar[str]
    # By the model type of a language model that it serves, that of the two together.
    model_types: ClassVar[Mapping[str, str]]
    # The modules of the whole model that it holds.
    modules: ClassVar[tuple[str, ...]]
    # Tensors' names, by the key of a parameter or else of its module. `{}` is a layer's number.
    tensor_names: ClassVar[Mapping[str, str]]
    # The tokens that stand for pictures and the like, by a tokenizer's name for each.
    marks: ClassVar[Mapping[str, str]]
    # Those without which it cannot take a picture.
    needed_marks: ClassVar[tuple[str, ...]]
    # By the attribute of a vision config, its key.
    sizes: ClassVar[Mapping[str, str]]
    # What the released models subtract from each colour, and then divide by.
    usual_mean: ClassVar[float]
    usual_deviation: ClassVar[float]

    def read(self, file: GgufFile, keys: Metadata, text_config: Any) -> dict[str, Any]:
        """The vision config's attributes."""
        most = {"block_count": len(file.tensors)}
        found = {
            name: keys.count(key, most=most.get(key) or max(longest_side(file), 1))
            for name, key in self.sizes.items()
        }
        if keys.count("embedding_length") % keys.count("attention.head_count"):
            raise GgufError(f"{keys.name('attention.head_count')} does not divide its width")
        return found

    def text_config(self, alone: Any) -> Any:
        """The language model's config within the whole, from the one that it runs alone with."""
        return copy.deepcopy(alone)

    def describe(self, config: Any) -> dict[str, Any]:
        """For the whole model's config. Raises ValueError if no file can say it."""
        return {key: getattr(config.vision_config, name) for name, key in self.sizes.items()}

    def require(self, config: Any, **implied: Any) -> None:
        for name, value in implied.items():
            if (own := getattr(config, name, value)) != value:
                raise ValueError(
                    f"a {self.name} projector implies {name}={value!r}, but this model has {own!r}"
                )

    def require_rope(self, vision_config: Any, base: int) -> None:
        stated = getattr(vision_config, "rope_parameters", None) or {}
        self.require(SimpleNamespace(**stated), rope_theta=base)

    def make_processor(self, config: Any, keys: Metadata, **parts: Any) -> Any:
        """`parts` are the tokenizer and the chat template."""
        raise NotImplementedError

    def image_settings(self, keys: Metadata) -> dict[str, Any]:
        """What every image processor takes from the file."""
        colours = {key: keys.items(key, float, 3) for key in ("image_mean", "image_std")}
        if min(colours["image_std"]) <= 0:
            raise GgufError(f"{keys.name('image_std')} should be positive")
        return {"patch_size": keys.count("patch_size"), "do_normalize": True, **colours}

    def adjust(self, placement: Placement, config: Any) -> Placement:
        """Corrects how a parameter lies in the file."""
        return placement

    def _name(self, key: str) -> str:
        pattern = _NUMBER.sub("{}", key)
        module, _, kind = pattern.rpartition(".")
        if pattern not in self.tensor_names and module not in self.tensor_names:
            raise ValueError(f"a {self.name} projector has no place for {key}")
        name = self.tensor_names.get(pattern) or f"{self.tensor_names[module]}.{kind}"
        return name.format(*_NUMBER.findall(key))

    def _place(self, key: str, shape: tuple[int, ...]) -> Placement:
        placement = Placement(key, (self._name(key),), shape, is_packable=len(shape) == 2)
        # A file has no tensor without dimensions.
        return placement if shape else replace(placement, shape=(1,), model_shape=())

    def placements(self, config: Any) -> list[Placement]:
        """One for each stored tensor of the whole model's `modules`."""
        state = empty_packed_model(config, {}, torch.float32, with_vision=True).state_dict()
        own = (key for key in state if key.startswith(self.modules))
        return [self.adjust(self._place(key, tuple(state[key].shape)), config) for key in own]


def shape_of(file: GgufFile, name: str, rank: int) -> tuple[int, ...]:
    """For a size that no key states."""
    if name not in file.tensors:
        raise GgufError(f"it lacks the tensor {name}")
    if len(shape := tuple(file.tensors[name].shape)) != rank or not all(shape):
        raise GgufError(f"{name} should have {rank} dimensions, but has shape {list(shape)}")
    return shape
