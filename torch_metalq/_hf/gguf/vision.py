"""A projector's file as the vision half of an image-text model, and back."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from ..._base.text import format_names
from ..._formats import FORMATS, decode
from ..._gguf import GgufError, GgufFile, Metadata, TensorSource, about, find_strings, quote
from ..._quantize.survey import packed_formats
from ..model_classes import has_vision
from ..processors import naming_the_cause
from .families import model_type_of, projectors
from .projector import ARCHITECTURE, KIND_KEYS, VISION_KEYS, Projector
from .tokenizer import PREFIX, read_tokenizer
from .weights import Placement, check_tensors, tensor_sources

_AUDIO_TENSORS = ("a.", "mm.a.")
_WIDTH_KEY = "projection_dim"


def projector_for(text_config: Any) -> Projector:
    for row in projectors():
        if model_type_of(text_config) in row.model_types:
            return row
    known = sorted(whole for row in projectors() for whole in row.model_types.values())
    raise GgufError(
        f"as GGUF, a {text_config.model_type} model takes only text, not pictures; those that "
        f"take a projector are {', '.join(known)}"
    )


def _check_fit(file: GgufFile, row: Projector, text_config: Any) -> None:
    if file.metadata.get("general.architecture") != ARCHITECTURE:
        raise GgufError("it is a GGUF file, but not a projector")
    kind = next((file.metadata[key] for key in KIND_KEYS if key in file.metadata), None)
    if kind != row.name:
        raise GgufError(
            f"it is a projector of the kind {quote(kind)}, but the one that can be read for a "
            f"{text_config.model_type} model is {row.name!r}"
        )
    if (width := Metadata(file.metadata, VISION_KEYS).count(_WIDTH_KEY)) != text_config.hidden_size:
        raise GgufError(
            f"it is for a model of width {width}, but this one's is {text_config.hidden_size}"
        )


def _mark_ids(row: Projector, text_file: GgufFile) -> dict[str, int]:
    """By a tokenizer's name for each."""
    tokens = Metadata(text_file.metadata, PREFIX).strings("tokens")
    places = find_strings(tokens, set(row.marks.values()))
    if missing := [row.marks[name] for name in row.needed_marks if row.marks[name] not in places]:
        raise GgufError(f"its tokenizer lacks {format_names(missing)}, so it cannot take pictures")
    return {name: places[mark] for name, mark in row.marks.items() if mark in places}


@dataclass(frozen=True)
class Vision:
    """A projector that fits a language model."""

    row: Projector
    file: GgufFile
    # That of the two together.
    config: Any
    marks: Mapping[str, str]

    @classmethod
    def of(cls, file: GgufFile, text_file: GgufFile, text_config: Any) -> "Vision":
        with about(text_file.path):
            row = projector_for(text_config)
            ids = _mark_ids(row, text_file)
        with about(file.path):
            _check_fit(file, row, text_config)
            try:
                config = AutoConfig.for_model(
                    row.model_types[model_type_of(text_config)],
                    text_config=row.text_config(text_config),
                    vision_config=row.read(file, Metadata(file.metadata, VISION_KEYS), text_config),
                    tie_word_embeddings=text_config.tie_word_embeddings,
                )
            except StrictDataclassError as error:
                cause = error.__cause__ or error
                raise GgufError(f"transformers refuses its vision tower: {cause}") from error
        config.update({f"{k}_id": v for k, v in ids.items() if hasattr(config, f"{k}_id")})
        return cls(row, file, config, {name: row.marks[name] for name in ids})

    def placements(self) -> list[Placement]:
        placements = self.row.placements(self.config)
        audio = [name for name in self.file.tensors if name.startswith(_AUDIO_TENSORS)]
        with about(self.file.path):
            check_tensors(self.file, placements, audio)
        if audio:
            warnings.warn(f"{self.file.path} is loaded without its audio encoder", stacklevel=3)
        return placements

    def processor(self, text_file: GgufFile) -> Any:
        with about(text_file.path):
            tokenizer = read_tokenizer(text_file.metadata, self.marks)
        parts = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
        keys = Metadata(self.file.metadata, VISION_KEYS)
        with naming_the_cause(str(self.file.path)):
            return self.row.make_processor(self.config, keys, **parts)


def projector_to_save(config: Any) -> Projector | None:
    """None unless `config` has a vision tower of a kind that a projector holds."""
    rows = (row for row in projectors() if config.model_type in row.model_types.values())
    return next(rows, None) if has_vision(config) else None


def describe_projector(
    row: Projector, config: Any, tokenizer: Any, processor: Any
) -> dict[str, Any]:
    """Without a processor, pictures are taken to be normalised as the released models' are."""
    vocabulary = tokenizer.get_vocab()
    for name in row.needed_marks:
        index = vocabulary.get(row.marks[name])
        if index is None or getattr(config, f"{name}_id", index) != index:
            raise ValueError(
                f"a {row.name} projector implies that the model's {name} is {row.marks[name]}, "
                "but by this tokenizer it is not"
            )
    mean, deviation = row.usual_mean, row.usual_deviation
    if processor is not None:
        images = processor.image_processor
        mean, deviation = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
    colours = {
        key: torch.tensor(values, dtype=torch.float64, device="cpu").expand(3).tolist()
        for key, values in (("image_mean", mean), ("image_std", deviation))
    }
    keys = {_WIDTH_KEY: config.text_config.hidden_size, **row.describe(config), **colours}
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        row.kind_key: row.name,
        **{f"{VISION_KEYS}.{key}": value for key, value in keys.items()},
    }


def projector_tensors(row: Projector, model: Any) -> list[TensorSource]:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    placements, state, formats = row.placements(config), model.state_dict(), packed_formats(model)
    held = {key for key in state if key.startswith(row.modules)}
    if odd := sorted(held ^ {placement.key for placement in placements}):
        raise ValueError(f"the vision tower differs from its config in {format_names(odd)}")
    tensors = []
    for placement in placements:
        weight, format = state[placement.key], FORMATS.get(formats.get(placement.key, ""))
        if format and not placement.is_packable:
            weight, format = decode(weight.cpu(), format), None
        tensors += tensor_sources(placement, weight, format)
    return tensors
