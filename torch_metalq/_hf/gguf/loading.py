"""From a GGUF file, here or on the Hub, to a tokenizer and a model whose weights stay packed."""

import copy
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import AutoConfig, PreTrainedConfig

from ..._base.text import format_names
from ..._device import present_device
from ..._gguf import GgufError, GgufFile, Metadata, about, open_gguf, shard_names
from ..._ops.checks import check_float_dtype
from ..._quantize.patch import adopt_tilings
from ..._stream import (
    Amount,
    Locate,
    advising_a_budget,
    check_fit,
    locate_in_gguf,
    parse_budget,
    stream_experts,
)
from ..assembly import empty_packed_model, fill_model
from .families import architecture_for, architecture_of, model_type_of
from .leftovers import check_weights_are_plain
from .mtp import note_any_head
from .projector import key_in_whole
from .projector_files import Mmproj, find_vision
from .scales import is_scaled, read_tails, scale_tensors
from .tokenizer import PREFIX, read_tokenizer, read_vocabulary
from .traits import TOKEN_TABLE
from .variants import check_experts_are_stacked
from .vision import Vision
from .weights import Placement, check_tensors, choose_formats, read_parameter

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _locate(source: str | os.PathLike[str], filename: str | None) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        if filename is not None:
            return path / filename
        names = format_names(sorted(file.name for file in path.glob("*.gguf")), most=8)
        advice = f"give one of its files as `filename`: {names}" if names else "it has no GGUF file"
        raise ValueError(f"{path} is a folder; {advice}")
    if path.exists():
        if filename is not None:
            raise ValueError(f"{path} is a file, so it cannot hold {filename}")
        return path
    is_repository = isinstance(source, str) and _REPOSITORY.fullmatch(source)
    if is_repository and filename is not None:
        paths = [huggingface_hub.hf_hub_download(str(source), n) for n in shard_names(filename)]
        return Path(paths[0])
    could_be_meant = is_repository and path.suffix.lower() != ".gguf"
    advice = "; for a repository on the Hub, give `filename` too" if could_be_meant else ""
    raise FileNotFoundError(f"there is no file or folder {path}{advice}")


def _own_copy(config: PreTrainedConfig | str | os.PathLike[str]) -> Any:
    """The text model's config, without the quantisation of the checkpoint that it came from."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = AutoConfig.from_pretrained(path if path.exists() else os.fspath(config))
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(
            f"config should be a transformers config, a name or a folder, got {config!r}"
        )
    own = copy.deepcopy(config.get_text_config())
    vars(own).pop("quantization_config", None)
    return own


def _set_token_ids(config: Any, file: GgufFile) -> None:
    """The file's take precedence, and end tokens that the config has already are kept too."""
    if f"{PREFIX}.tokens" not in file.metadata:
        return
    vocabulary = read_vocabulary(file.metadata)
    if len(vocabulary.tokens) > config.vocab_size:
        raise GgufError(
            f"it has {len(vocabulary.tokens)} tokens, but {TOKEN_TABLE} has "
            f"{config.vocab_size} rows"
        )
    own = config.eos_token_id
    ends = [*vocabulary.end_ids(), *(own if isinstance(own, list) else [own])]
    ends = [index for index in dict.fromkeys(ends) if index is not None]
    config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    config.bos_token_id = vocabulary.ids.get("bos", config.bos_token_id)
    config.pad_token_id = vocabulary.ids.get("padding", config.pad_token_id)


def _suppressed_tokens(file: GgufFile, config: Any) -> list[int]:
    """Those that llama.cpp's samplers never choose."""
    keys = Metadata(file.metadata, PREFIX)
    listed = keys.items("suppress_tokens", int) if keys.peek("suppress_tokens") else []
    return [index for index in listed if 0 <= index < config.vocab_size]


def _match(file: GgufFile, given: Any = None) -> tuple[Any, list[Placement]]:
    """The config, which is `given` or else the file's, and where each parameter lies."""
    found = architecture_of(file)
    check_weights_are_plain(file)
    check_experts_are_stacked(file)
    if given is None:
        architecture, config = found, found.read_config(file)
    else:
        architecture = architecture_for(given) or found
        if (architecture.name, architecture.model_type) != (found.name, model_type_of(given)):
            raise GgufError(
                f"it holds a {found.name} model, but the config is of {given.model_type}; "
                "leave the config out to use the file's own"
            )
        config = architecture.as_built(given)
        architecture.fit_config(config, file)
    _set_token_ids(config, file)
    placements = architecture.placements(config, file.tensors.keys() - scale_tensors(file))
    check_tensors(file, placements, architecture.spare_tensors(file, config))
    return config, placements


def _locate_experts(file: GgufFile, placements: Sequence[Placement]) -> Locate:
    experts = [p for p in placements if p.is_packable and len(p.shape) == 3]
    tails = {
        name: read_tails(file, file.tensors[name]).numpy().tobytes()
        for placement in experts
        if is_scaled(file, placement.names)
        for name in placement.names
    }
    return locate_in_gguf(file, {p.key: (p.names, p.is_interleaved) for p in experts}, tails)


def load_gguf(
    path: str | os.PathLike[str],
    filename: str | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    config: PreTrainedConfig | str | os.PathLike[str] | None = None,
    expert_budget: Amount | None = None,
    mmproj: Mmproj = False,
) -> Any:
    """The causal language model in a GGUF file, in eval mode, with its weights still packed.

    `path` is a file, or else a folder or a repository on the Hub that holds `filename`. `device`
    defaults to the best one present, and `dtype`, that of the activations, to float32 on the CPU
    and bfloat16 on a GPU. `config`, or the name or folder of one, replaces what the file states.

    With an `expert_budget`, such as `"4GB"` or `"50%"`, experts are read as tokens choose them.

    With `mmproj`, it is the image-text model. That names the projector's file, or is True to find
    it beside the model.
    """
    device = present_device(device)
    if dtype is None:
        # Some models' activations overflow float16.
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    check_float_dtype(dtype, "dtype")
    if expert_budget is not None:
        parse_budget(expert_budget)
    settings = None if config is None else _own_copy(config)
    file = open_gguf(_locate(path, filename), compact=True)
    with about(file.path):
        settings, placements = _match(file, settings)
    vision = find_vision(mmproj, file, settings, path, filename) if mmproj else None
    if vision:
        placements = [replace(p, key=key_in_whole(p.key)) for p in placements]
    with about(file.path):
        by_key = {placement.key: (file, placement) for placement in placements}
        if expert_budget is not None:
            locate = _locate_experts(file, placements)
        formats = choose_formats(file, placements)
        suppressed = _suppressed_tokens(file, settings)
    if vision:
        settings, of_tower = vision.config, vision.placements()
        by_key |= {placement.key: (vision.file, placement) for placement in of_tower}
        with about(vision.file.path):
            formats |= choose_formats(vision.file, of_tower)

    names = {key: format.name for key, format in formats.items()}
    model = empty_packed_model(settings, names, dtype, with_vision=vision is not None)
    tilings = {p.key: p.fixed_tiling(formats.get(p.key)) for p in placements}
    adopt_tilings(model, {key: tiling for key, tiling in tilings.items() if tiling})
    if suppressed:
        model.generation_config.suppress_tokens = suppressed
    if expert_budget is not None:
        stream_experts(model, locate, expert_budget, device)
    check_fit(model, device)
    with advising_a_budget(model, device):
        fill_model(model, lambda key: read_parameter(*by_key[key], formats.get(key)), device)
    note_any_head(model, file)
    # PEFT saves this with an adapter, as its base model.
    model.name_or_path = str(file.path.absolute())
    return model


def load_gguf_tokenizer(path: str | os.PathLike[str], filename: str | None = None) -> Any:
    """The tokenizer in a GGUF file, with its chat template. Arguments are as for `load_gguf`."""
    file = open_gguf(_locate(path, filename))
    with about(file.path):
        return read_tokenizer(file.metadata)


def _vision_of(
    path: str | os.PathLike[str], filename: str | None, mmproj: Mmproj
) -> tuple[GgufFile, Vision]:
    file = open_gguf(_locate(path, filename))
    with about(file.path):
        config = architecture_of(file).read_config(file)
    return file, find_vision(mmproj, file, config, path, filename)


def load_gguf_processor(
    path: str | os.PathLike[str], filename: str | None = None, *, mmproj: Mmproj = True
) -> Any:
    """transformers' processor for a GGUF file and its projector, with the tokenizer in it.

    Arguments are as for `load_gguf`.
    """
    if not mmproj:
        raise ValueError("a processor needs a projector; for text alone, use load_gguf_tokenizer")
    file, vision = _vision_of(path, filename, mmproj)
    return vision.processor(file)


def locate_projector(path: str | os.PathLike[str], filename: str | None, mmproj: Mmproj) -> Path:
    """The one that `load_gguf` would take."""
    return _vision_of(path, filename, mmproj)[1].file.path


def read_outline(path: str | os.PathLike[str], filename: str | None) -> tuple[Any, dict[str, str]]:
    """The config that `load_gguf` would find, and the format of each matrix that it would pack."""
    file = open_gguf(_locate(path, filename), compact=True)
    with about(file.path):
        config, placements = _match(file)
        return config, {key: f.name for key, f in choose_formats(file, placements).items()}


def float_readers(path: str) -> tuple[Any, dict[str, Callable[[], torch.Tensor]]]:
    """The file's config, and by its key a function that reads each parameter in float."""
    file = open_gguf(_locate(path, None), compact=True)
    with about(file.path):
        config, placements = _match(file)
    return config, {p.key: partial(read_parameter, file, p, None) for p in placements}
