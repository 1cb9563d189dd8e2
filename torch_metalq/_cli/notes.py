"""What a user should hear about a packed model without asking for the whole report."""

from collections import Counter
from typing import TYPE_CHECKING

from torch import nn

from .._base.text import format_bytes, format_table
from .._hf.packing import Packing
from .._quantize.plan import packing_notes
from .._quantize.survey import find_matrices, parameter_bytes
from .._stream import StreamedMoE, find_store

if TYPE_CHECKING:
    from .._hf.loading import LoadedModel


def _stored_matrices(model: nn.Module) -> list[tuple[str, str | None, int]]:
    """The name, format and size of each."""
    held = [(m.uses[0].name, m.uses[0].format, m.parameter.nbytes) for m in find_matrices(model)]
    return held + [
        (f"{key}.{name}", format, module._packed(name).nbytes)
        for key, module in model.named_modules()
        if isinstance(module, StreamedMoE)
        for name, format in module.formats.items()
    ]


def describe_weights(loaded: "LoadedModel", packing: Packing) -> str:
    if loaded.report and packing.size is None:
        return packing.recipe
    sizes: Counter[str] = Counter()
    for _, format, size in _stored_matrices(loaded.model):
        if format:
            sizes[format] += size
    return "/".join(format for format, _ in sizes.most_common()) or "float"


def describe_memory(loaded: "LoadedModel") -> str:
    if store := find_store(loaded.model):
        others, arena = map(format_bytes, (parameter_bytes(loaded.model), store.arena_bytes))
        return f"{arena} for streamed experts, and {others} of other weights"
    if (report := loaded.report) is None:
        return f"{format_bytes(parameter_bytes(loaded.model))} of weights, as they were stored"
    sizes = f"{format_bytes(report.bytes_before)} -> {format_bytes(report.bytes_after)} of weights"
    notes = "; ".join(packing_notes(report))
    return f"{sizes} ({notes}; see --report)" if notes else sizes


def describe_matrices(model: nn.Module) -> str:
    rows = [
        (name, format or "float", format_bytes(size))
        for name, format, size in _stored_matrices(model)
    ]
    return format_table([("layer", "format", "size"), *rows], "<<>")


def describe_layers(loaded: "LoadedModel") -> str:
    return str(loaded.report) if loaded.report else describe_matrices(loaded.model)
