"""From a transformers model, packed or not, to a GGUF file."""

import copy
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import gguf
import torch
from torch import Tensor

from ..._base.text import format_names
from ..._formats import FORMATS, Format, decode
from ..._gguf import TensorSource, tensor_type, write_gguf
from ..._nn.placeholders import packed_formats
from .architectures import Architecture
from .config_saving import describe_config
from .layout import HEAD, Placement, find_placements
from .tokenizer_saving import describe_tokenizer

_FLOAT32 = int(gguf.GGMLQuantizationType.F32)
_HALF_FORMATS = {torch.float16: FORMATS["f16"], torch.bfloat16: FORMATS["bf16"]}


def _placements(model: Any, architecture: Architecture) -> list[Placement]:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.tie_word_embeddings = False
    placements = find_placements(architecture, config)
    held, wanted = model.state_dict().keys(), [placement.key for placement in placements]
    if missing := [key for key in wanted if key not in held]:
        raise ValueError(
            f"expected a whole causal language model, but this {type(model).__name__} lacks "
            f"{format_names(missing)}"
        )
    if others := sorted(held - set(wanted)):
        raise ValueError(f"a {architecture.name} GGUF has no place for {format_names(others)}")
    return placements


def _is_tied(state: Mapping[str, Tensor]) -> bool:
    """By the weights, because a config can say so of a pair that has since been parted."""
    head, table = state["lm_head.weight"], state["model.embed_tokens.weight"]
    return head.device == table.device and head.data_ptr() == table.data_ptr()


def _check_weight(placement: Placement, weight: Tensor, format: Format | None) -> None:
    if weight.is_meta:
        raise ValueError(f"{placement.key} is on the meta device, so its values are not here")
    *rows, width = placement.shape
    expected = [*rows, format.row_bytes(width) if format else width]
    if list(weight.shape) != expected or not (format or weight.is_floating_point()):
        raise ValueError(
            f"by the model's config {placement.key} should be {format.name if format else 'float'} "
            f"{expected}, but is {weight.dtype} {list(weight.shape)}"
        )


def _stored_part(placement: Placement, weight: Tensor, format: Format | None, index: int) -> Tensor:
    part = placement.parts(weight)[index].cpu()
    if not placement.is_packable:
        # ggml computes with norms, biases and routers in float32 only.
        part = (decode(part, format) if format else part.float()) + placement.offset
    elif part.dtype not in (torch.uint8, *_HALF_FORMATS):
        part = part.float()
    return placement.in_file_order(part)


def _sources(placement: Placement, weight: Tensor, format: Format | None) -> list[TensorSource]:
    if placement.is_transposed and format is None:
        weight = weight.mT
    _check_weight(placement, weight, format)
    stored = (format or _HALF_FORMATS.get(weight.dtype)) if placement.is_packable else None
    ggml_type = stored.ggml_type if stored else _FLOAT32
    load = partial(_stored_part, placement, weight, format)
    return [
        TensorSource(name, placement.part_shape, ggml_type, partial(load, index))
        for index, name in enumerate(placement.names)
    ]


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


def _end_ids(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def save_gguf(model: Any, tokenizer: Any, path: str | os.PathLike[str]) -> None:
    """Write a transformers causal language model and its tokenizer as one GGUF file.

    Packed matrices are written byte for byte, and float ones in their dtype. The model may be on
    any device, and is left as it was. So is a file at `path`, until the new one is whole.
    """
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise TypeError(f"expected a transformers model, got {type(model).__name__}")
    description = describe_config(model.config)
    architecture = description.architecture
    placements = _placements(model, architecture)
    state, formats = model.state_dict(), packed_formats(model)
    omits_head = _is_tied(state) and not architecture.needs_head
    tensors = [
        TensorSource(name, factors.shape, _FLOAT32, factors.clone)
        for name, factors in description.tensors.items()
    ]
    for placement in placements:
        if not (omits_head and placement.names == (HEAD,)):
            format = FORMATS[formats[placement.key]] if placement.key in formats else None
            tensors += _sources(placement, state[placement.key], format)
    metadata = {
        **_general(model, architecture.name, tensors),
        **description.metadata,
        **describe_tokenizer(tokenizer, model.config.vocab_size, _end_ids(model)),
    }
    write_gguf(path, metadata, tensors)
