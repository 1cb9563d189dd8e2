"""From a transformers model, packed or not, to a GGUF file."""

import copy
import math
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import gguf
from torch import Tensor, nn
from transformers import ProcessorMixin

from ..._base.files import replacing_file
from ..._base.text import format_names
from ..._formats import FORMATS
from ..._gguf import TensorSource, tensor_type, write_gguf
from ..._quantize.sizing import Growth, packed_bytes
from ..._quantize.survey import find_matrices, packed_formats, packed_tilings
from ..mtp import head_to_save
from .architecture import Architecture
from .families import architecture_to_save
from .mtp import head_placements, with_head_block
from .projector import ARCHITECTURE
from .projector_files import Mmproj, projector_beside
from .scales import with_scales_merged
from .tokenizer import PREFIX, describe_tokenizer
from .variants import with_gate_and_up_apart
from .vision import describe_projector, projector_tensors, projector_to_save
from .weights import FLOAT32, Placement, stored_bytes, stored_format, tensor_sources

_HEAD = "lm_head.weight"
# Tells the keys of an MTP head from those of the model.
_MTP = "mtp."
_TABLES = ("model.embed_tokens.weight", "model.embeddings.weight")


def _text_part(model: Any, architecture: Architecture) -> Any:
    """Of a model that also takes images or sound, its decoder and head, named as if alone."""
    if model.config.get_text_config() is model.config or model.get_output_embeddings() is None:
        return model
    part: Any = nn.ModuleDict(
        {"model": model.get_decoder(), "lm_head": model.get_output_embeddings()}
    )
    part.config = copy.deepcopy(architecture.as_built(model.config))
    part.config.name_or_path = model.config.name_or_path
    part.generation_config = model.generation_config
    return part


def _warn_of_the_rest(whole: Any, accounted: tuple[str, ...], why: str) -> None:
    """`accounted` are the modules that a projector holds, or that the caller left out."""
    kept = set(map(id, _text_part(whole, architecture_to_save(whole.config)).parameters()))
    others = (
        n for n, p in whole.named_parameters() if id(p) not in kept and not n.startswith(accounted)
    )
    if names := sorted({name.removeprefix("model.").partition(".")[0] for name in others}):
        warnings.warn(
            f"a GGUF holds the text model alone, so it lacks {format_names(names)}{why}",
            stacklevel=3,
        )


def _config_to_place(model: Any, omits_head: bool) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.tie_word_embeddings = omits_head
    return config


def _placements(model: Any, architecture: Architecture) -> list[Placement]:
    state = model.state_dict()
    omits_head = _is_tied(state) and not architecture.needs_head
    placements = architecture.placements(_config_to_place(model, omits_head))
    held = state.keys() - ({_HEAD} if omits_head else set())
    wanted = [placement.key for placement in placements]
    if missing := [key for key in wanted if key not in held]:
        raise ValueError(
            f"expected a whole causal language model, but this {type(model).__name__} lacks "
            f"{format_names(missing)}"
        )
    if others := sorted(held - set(wanted)):
        raise ValueError(f"a {architecture.name} GGUF has no place for {format_names(others)}")
    tilings = packed_tilings(model)
    for placement in placements:
        if tilings.get(placement.key, placement.tiling) != placement.tiling:
            raise ValueError(f"{placement.key} has its columns tiled for another model's heads")
    # These have the file's order already.
    return [replace(p, tiling=None) if p.key in tilings else p for p in placements]


def growth_in_gguf(outline: Any, with_projector: bool) -> Growth:
    """A file may hold a matrix in a wider format than the model does, or twice, or not at all."""
    architecture = architecture_to_save(outline.config)
    text = _text_part(outline, architecture)
    parameters = dict(text.named_parameters(remove_duplicate=False))
    is_tied = any(parameters.get(key) is parameters[_HEAD] for key in _TABLES)
    config = _config_to_place(text, is_tied and not architecture.needs_head)
    placed = [(parameters.get(p.key), p) for p in architecture.placements(config)]
    if with_projector and (row := projector_to_save(outline.config)):
        parameters = dict(outline.named_parameters(remove_duplicate=False))
        placed += [(parameters.get(p.key), p) for p in row.placements(outline.config)]
    growth = {}
    for matrix in find_matrices(outline):
        own = [placement for parameter, placement in placed if parameter is matrix.parameter]
        growth[matrix.uses[0].key] = {
            name: sum(stored_bytes(each, format) for each in own) - packed_bytes(matrix, format)
            for name, format in FORMATS.items()
            if matrix.width % format.block_size == 0
        }
    return growth


def _warn_of_narrowing(placements: Sequence[Placement], formats: Mapping[str, str]) -> None:
    changes = [
        f"{placement.key} ({format.name} to {stored.name})"
        for placement in placements
        if (format := FORMATS.get(formats.get(placement.key, "")))
        and (stored := stored_format(placement, format))
        and stored is not format
    ]
    if changes:
        warnings.warn(
            "a GGUF holds some matrices' columns in another order, which their blocks are too "
            "long to take, so these are encoded again with more bits and next to no loss: "
            f"{format_names(changes)}",
            stacklevel=4,
        )


def _warn_of_transposing(placements: Sequence[Placement], formats: Mapping[str, str]) -> None:
    packed = (p.key for p in placements if p.latent and p.key in formats)
    if keys := [key for key in packed if FORMATS[formats[key]].block_size > 1]:
        warnings.warn(
            "a GGUF holds the keys' rows of these matrices transposed, so those are encoded again "
            f"with at least 8 bits: {format_names(keys)}",
            stacklevel=4,
        )


def _is_tied(state: Mapping[str, Tensor]) -> bool:
    """By the weights, because a config can say so of a pair that has since been parted."""
    head, table = state.get(_HEAD), next((state[key] for key in _TABLES if key in state), None)
    if head is None or table is None:
        return False
    return head.device == table.device and head.data_ptr() == table.data_ptr()


def _general(model: Any, name: str, tensors: Sequence[TensorSource]) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "general.architecture": name,
        "general.type": "model",
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    # Not the whole of a path, which is nobody else's business.
    if title := PurePath(model.config.name_or_path).name:
        metadata["general.name"] = title
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[tensor_type(tensor.ggml_type).name] += math.prod(tensor.shape)
    commonest = weights.most_common(1)[0][0]
    for label in (f"MOSTLY_{commonest}", f"MOSTLY_{commonest}_M", f"ALL_{commonest}"):
        if label in gguf.LlamaFileType.__members__:
            metadata.setdefault("general.file_type", int(gguf.LlamaFileType[label]))
    return metadata


def check_exportable(config: Any) -> None:
    """Raise ValueError, with the reason, unless `save_gguf` can write a model of this config."""
    architecture = architecture_to_save(config)
    architecture.describe_config(architecture.as_built(config))


def _language_file(model: Any, tokenizer: Any) -> tuple[dict[str, Any], list[TensorSource]]:
    architecture = architecture_to_save(model.config)
    head = head_to_save(model)
    model = _text_part(model, architecture)
    keys, config_tensors = architecture.describe_config(model.config)
    placements = _placements(model, architecture)
    state, formats = model.state_dict(), packed_formats(model)
    if head:
        keys = with_head_block(keys, architecture)
        of_head = head_placements(architecture, model.config)
        placements += [replace(p, key=_MTP + p.key) for p in of_head]
        state |= {_MTP + key: tensor for key, (tensor, _) in head.items()}
        formats |= {_MTP + key: name for key, (_, name) in head.items() if name}
    _warn_of_narrowing(placements, formats)
    _warn_of_transposing(placements, formats)
    tensors = [TensorSource(n, t.shape, FLOAT32, t.clone) for n, t in config_tensors.items()]
    for placement in placements:
        format = FORMATS[formats[placement.key]] if placement.key in formats else None
        if format and format._unscaled:
            # Each has scales of its own.
            placement = with_gate_and_up_apart(placement)
        tensors += tensor_sources(placement, state[placement.key], format)
    tensors = with_scales_merged(tensors)
    general = _general(model, architecture.name, tensors)
    return general | keys | tokenizer_metadata(model, tokenizer), tensors


def tokenizer_metadata(model: Any, tokenizer: Any) -> dict[str, Any]:
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    vocabulary = model.config.get_text_config().vocab_size
    merging = architecture_to_save(model.config).merging_tokenizer
    metadata = describe_tokenizer(tokenizer, vocabulary, ends, merging)
    if suppressed := model.generation_config.suppress_tokens:
        metadata[f"{PREFIX}.suppress_tokens"] = list(suppressed)
    return metadata


def _projector_path(config: Any, path: Path, mmproj: Mmproj) -> Path | None:
    if isinstance(mmproj, bool | None):
        return projector_beside(path) if mmproj and projector_to_save(config) else None
    if not projector_to_save(config):
        raise ValueError(f"no projector can be written for this {config.model_type} model")
    if (named := Path(mmproj).expanduser()).resolve() == path.resolve():
        raise ValueError("a model and its projector need two different files")
    return named


def save_gguf(
    model: Any, tokenizer: Any, path: str | os.PathLike[str], *, mmproj: Mmproj = True
) -> list[Path]:
    """Write a transformers language model and its tokenizer as GGUF. Returns the files written.

    Packed matrices are written byte for byte, unless a warning says otherwise, and float ones in
    their dtype. The model may be on any device, and is left as it was. So is a file at `path`,
    until the new one is whole.

    For an image-text model, give its processor as `tokenizer`. Its vision tower goes into a second
    file, the projector, which `mmproj` names. True is `mmproj-` and the first file's name, or a
    warning if no projector can hold the tower, and False leaves the tower out.
    """
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"expected a transformers model, got {type(model).__name__}")
    processor = None
    if isinstance(tokenizer, ProcessorMixin):
        processor, tokenizer = tokenizer, copy.copy(tokenizer.tokenizer)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    written, row = [Path(path).expanduser()], projector_to_save(model.config)
    beside = _projector_path(model.config, written[0], mmproj)
    language = _language_file(model, tokenizer)
    accounted, why = row.modules if row else (), ""
    with ExitStack() as stack:
        if row and beside:
            try:
                keys = describe_projector(row, model.config, tokenizer, processor)
                tensors = projector_tensors(row, model)
            except ValueError as error:
                if mmproj is not True:
                    raise
                accounted, why = (), f"; no projector is written, because {error}"
            else:
                # It takes its place only once the language model has.
                temporary = stack.enter_context(replacing_file(beside))
                write_gguf(temporary, _general(model, ARCHITECTURE, tensors) | keys, tensors)
                written.append(beside)
        _warn_of_the_rest(model, accounted, why)
        write_gguf(path, *language)
    return written
