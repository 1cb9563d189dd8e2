"""Gives each of a model's parameters its tensors, and refuses a checkpoint that does not fit."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..._base.text import format_names
from ..._formats import row_chunks
from ..._quantize.survey import find_matrices
from .. import compat
from ..checkpoints import tie_on_meta, untie
from .layout import Layout, Stored
from .places import Place, Places
from .tensors import Tensors

# Activations and the cache stay in float here, so their scales have no use.
_UNNEEDED = re.compile(
    r"[._](input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)$"
    r"|rotary_emb\.inv_freq$|position_ids$|(^|\.)mtp\."
)
_TOWER = re.compile(r"(model\.)?(vis|audio_|embed_(vision|audio)|multi_modal_projector)")
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")
_HALVES = ("the gate", "the up projection")

# Those of one parameter, each with K last.
Parts = list[tuple[Place, Stored]]


def transposed_keys(model: Any) -> set[str]:
    """Those of the float matrices that have K second to last."""
    return {use.key for m in find_matrices(model) if m.is_transposed for use in m.uses}


def _open_parts(model: Any, layout: Layout) -> dict[str, Parts]:
    places, state, transposed = Places(model), model.state_dict(), transposed_keys(model)
    parts: dict[str, Parts] = defaultdict(list)
    for name in layout.tensors.headers:
        if (place := places.find(layout.key(name))) is None:
            continue
        needed = place.within(state[place.key].mT if place.key in transposed else state[place.key])
        module = model.get_submodule(place.key.rpartition(".")[0])
        stored = layout.open(name, needed.shape[-1] if needed.dim() else 1, module)
        # A part is named as a linear layer is, and lies as one does.
        is_whole = place.expert is None and place.half is None
        is_turned = place.key in transposed and is_whole and not stored.has_k_last
        if stored.shape != (shape := needed.mT.shape if is_turned else needed.shape):
            raise ValueError(
                f"{name} holds {list(stored.shape)} values, but by config.json it should hold "
                f"{list(shape)}"
            )
        if is_turned:
            stored = stored.changed(lambda weight: weight.mT, stored.format)
        parts[place.key].append((place, stored))
    return dict(parts)


def _are_alike(one: Stored, other: Stored) -> bool:
    if (one.shape, one.format) != (other.shape, other.format):
        return False
    rows, others = one.read(), other.read()
    chunks = row_chunks(math.prod(one.shape[:-1]), one.shape[-1], torch.device("cpu"))
    return all(torch.equal(rows.values(chunk), others.values(chunk)) for chunk in chunks)


def _tie(model: Any, parts: dict[str, Parts]) -> None:
    """A head that was quantized apart from its table is no longer tied to it."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if target not in parts:
            continue
        if source not in parts or _are_alike(parts[target][0][1], parts[source][0][1]):
            parts.setdefault(source, parts.pop(target))
        else:
            untie(model, target)
    tie_on_meta(model)


def _gaps(key: str, whole: Tensor, parts: Parts) -> Iterator[str]:
    """What the parts leave unfilled. Raises ValueError if they fill anything twice."""
    is_by_expert = any(place.expert is not None for place, _ in parts)
    experts = range(len(whole) if is_by_expert else 1)
    holders: dict[tuple[int, int], str] = {}
    for place, stored in parts:
        own = experts if place.expert is None else [place.expert]
        for cell in product(own, (0, 1) if place.half is None else [place.half]):
            if (first := holders.setdefault(cell, stored.name)) != stored.name:
                raise ValueError(f"{first} and {stored.name} both hold {key}")
    for expert in experts:
        owner = f"expert {expert} in {key}" if is_by_expert else key
        if lacking := [name for half, name in enumerate(_HALVES) if (expert, half) not in holders]:
            yield owner if len(lacking) == 2 else f"{lacking[0]} of {owner}"


def _is_spare(model: Any, tensors: Tensors, name: str) -> bool:
    text = model.config.get_text_config()
    if (layer := _LAYER.match(name)) and int(layer[1]) >= getattr(
        text, "num_hidden_layers", math.inf
    ):
        # An MTP head, unless config.json has too few layers.
        return f"{layer[0]}enorm.weight" in tensors
    if _UNNEEDED.search(name) or (_TOWER.match(name) and text is model.config):
        return True
    if compat.is_expected_key(model, name):
        return True
    # AutoGPTQ gives every layer a bias, and compressed-tensors has given FP8 zero points.
    return name.endswith((".bias", "_zero_point")) and not tensors.read(name).float().any()


def match(model: Any, layout: Layout) -> dict[str, Parts]:
    """By key, for a float model on meta, which is then tied as the checkpoint is."""
    parts, tensors = _open_parts(model, layout), layout.tensors
    _tie(model, parts)
    own = (
        item for item in model.state_dict().items() if item[0] not in model.all_tied_weights_keys
    )
    faults = []
    if gaps := [gap for key, whole in own for gap in _gaps(key, whole, parts.get(key, []))]:
        faults.append(f"lacks {format_names(gaps)}")
    unclaimed = (name for name in tensors.headers if name not in tensors.claimed)
    if left := sorted(name for name in unclaimed if not _is_spare(model, tensors, name)):
        faults.append(f"has {format_names(left)}, which nothing in {type(model).__name__} takes")
    if faults:
        raise ValueError(f"the checkpoint {'; and it '.join(faults)}")
    return parts
