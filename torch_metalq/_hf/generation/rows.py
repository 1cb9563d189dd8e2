"""Makes one cache, padded on the left, from rows of other caches."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..cache.hybrid import attention_layers
from ..cache.layer import PackedLayer
from ..recurrent_state import recurrent_tensors, set_counts


class Row(NamedTuple):
    cache: Any
    # In that cache's batch.
    place: int
    # Its positions, without the padding before them.
    length: int


def _padded(vectors: Sequence[Tensor], rows: Sequence[Row]) -> Tensor:
    """A sliding layer holds fewer vectors than a row's length."""
    counts = [min(row.length, old.shape[2]) for old, row in zip(vectors, rows, strict=True)]
    _, heads, _, size = vectors[0].shape
    made = vectors[0].new_zeros(len(rows), heads, max(counts), size)
    for new, old, row, count in zip(made, vectors, rows, counts, strict=True):
        new[:, new.shape[1] - count :] = old[row.place, :, old.shape[2] - count :]
    return made


def _states(cache: Any) -> list[Tensor]:
    """The counts, which have no rows, are left out."""
    return [x for x in recurrent_tensors(cache.layers) if x.dim()]


def side_by_side(rows: Sequence[Row]) -> Any:
    """The rows' caches are dynamic or quantized, all of one kind, and stay as they are."""
    # By the id of a part of the first cache, what takes its place in the copy.
    parts: dict[int, Any] = {}
    for states in zip(*(_states(row.cache) for row in rows), strict=True):
        chosen = [state[row.place] for state, row in zip(states, rows, strict=True)]
        parts[id(states[0])] = torch.stack(chosen)
    floats = []
    by_row = [attention_layers(row.cache.layers) for row in rows]
    for index, first in by_row[0].items():
        layers = [each[index] for each in by_row]
        if isinstance(first, PackedLayer):
            given = [(x, row.place, row.length) for x, row in zip(layers, rows, strict=True)]
            parts[id(first)] = first.side_by_side(given)
        elif first.keys is not None and first.keys.dim() == 4:
            parts[id(first.keys)] = _padded([layer.keys for layer in layers], rows)
            parts[id(first.values)] = _padded([layer.values for layer in layers], rows)
            floats.append(index)
    made, held = copy.deepcopy(rows[0].cache, parts), max(row.length for row in rows)
    for index in floats:
        compat.set_length(made.layers[index], held)
    set_counts(made.layers, held)
    return made
