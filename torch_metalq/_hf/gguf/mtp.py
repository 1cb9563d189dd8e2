"""A model's MTP head, which a file holds as the block after the model's last."""

import copy
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

from ..._gguf import GgufFile, Metadata, about
from ..mtp import Weights, head_config, note_head
from .architecture import Architecture
from .families import architecture_of
from .weights import Placement, check_tensors, choose_formats, layer_of, read_parameter

_COUNT = "nextn_predict_layers"
_FIRST = "blk.0."
# The one list of a model with a head that has an entry for each block.
_RECURRENT = "attention.recurrent_layers"


def head_placements(
    architecture: Architecture, config: Any, held: Container[str] | None = None
) -> list[Placement]:
    """By their keys in a `Head`. `config` is the model's, and `held` names a file's tensors."""
    block = f"blk.{config.num_hidden_layers}."
    as_first = None if held is None else _AsFirst(held, block)
    alone = {p.key: p for p in architecture.placements(head_config(config), as_first)}
    norm, size = alone["model.norm.weight"], config.hidden_size

    def name(part: str) -> tuple[str]:
        return (f"{block}nextn.{part}.weight",)

    layer = [
        replace(p, names=tuple(block + each.removeprefix(_FIRST) for each in p.names))
        for key, p in alone.items()
        if key.startswith("model.layers.")
    ]
    # Without a last norm of its own, llama.cpp gives it the model's.
    has_norm = held is None or name("shared_head_norm")[0] in held
    return [
        *layer,
        replace(norm, names=name("shared_head_norm")) if has_norm else norm,
        *(replace(norm, key=f"{part}.weight", names=name(part)) for part in ("enorm", "hnorm")),
        Placement("eh_proj.weight", name("eh_proj"), (size, 2 * size), is_packable=True),
    ]


class _AsFirst:
    """A file's tensors, as if that block were its first."""

    def __init__(self, held: Container[str], block: str) -> None:
        self._held, self._block = held, block

    def __contains__(self, name: object) -> bool:
        return str(name).replace(_FIRST, self._block, 1) in self._held


def _read_head(architecture: Architecture, file: GgufFile, config: Any) -> Weights:
    with about(file.path):
        placements = head_placements(architecture, config, file.tensors)
        layer = config.num_hidden_layers
        # The model's two tables may be repeated there.
        spare = [n for n in file.tensors if layer_of(n) != layer or ".nextn." in n]
        check_tensors(file, placements, spare)
        formats = choose_formats(file, placements)
    names = {key: format.name for key, format in formats.items()}
    return {
        p.key: (read_parameter(file, p, formats.get(p.key)), names.get(p.key)) for p in placements
    }


def note_any_head(model: Any, file: GgufFile) -> None:
    """Of the file that the model was loaded from."""
    config = model.config.get_text_config()
    if f"blk.{config.num_hidden_layers}.nextn.eh_proj.weight" in file.tensors:
        architecture, brief = architecture_of(file), copy.copy(file)
        count = Metadata(file.metadata, architecture.name).count(_COUNT, 0, least=0)
        # Its vocabulary would stay in memory for as long as the model does.
        brief.metadata = {}
        note_head(model, partial(_read_head, architecture, brief, config), False, count > 1)


def with_head_block(keys: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """From the keys that describe a model alone."""
    prefix = f"{architecture.name}."
    more = {"block_count": keys[f"{prefix}block_count"] + 1, _COUNT: 1}
    if recurs := keys.get(prefix + _RECURRENT):
        more[_RECURRENT] = [*recurs, False]
    return keys | {prefix + key: value for key, value in more.items()}
