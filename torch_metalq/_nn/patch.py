"""Packs a model's weights in place."""

import warnings
from collections.abc import Iterable, Mapping

from torch import nn
from tqdm.auto import tqdm

from .._formats import Format, check_encodable, encode, find_format
from .embedding import packed_embedding_class
from .linear import QuantLinear
from .packed_module import PackedModule, frozen
from .report import LayerReport, QuantizationReport
from .survey import Matrix, find_matrices, find_obstacle, parameter_bytes


def _pack(matrix: Matrix, format: Format) -> None:
    dtype = matrix.parameter.dtype
    packed = frozen(encode(matrix.parameter, format))
    # The modules change class rather than being replaced, so hooks and references to them hold.
    for module in {use.module for use in matrix.uses}:
        if isinstance(module, nn.Embedding):
            float_class: type = type(module)
            module.__class__ = packed_embedding_class(float_class)
        else:
            module.__class__ = QuantLinear
        assert isinstance(module, PackedModule)
        module._hold(packed, format, dtype)


def _pack_and_report(matrix: Matrix, format: Format, skipped: str | None) -> LayerReport:
    bytes_before = matrix.parameter.nbytes
    if skipped is None:
        _pack(matrix, format)
    first, *others = matrix.uses
    packed = first.module if isinstance(first.module, PackedModule) else None
    return LayerReport(
        name=first.name,
        shape=tuple((packed.weight if packed else matrix.parameter).shape),
        format=packed.format if packed else None,
        bytes_before=bytes_before,
        bytes_after=matrix.parameter.nbytes,
        skipped=skipped,
        tied=tuple(use.name for use in others),
    )


def quantize_model(
    model: nn.Module,
    format: str,
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    *,
    progress: bool = False,
) -> QuantizationReport:
    """Pack the weight of every Linear and Embedding in place, and report on each matrix.

    `skip` lists layers to leave in float, and `overrides` gives others another format (the first
    match wins). Both take globs over whole parts of a layer's name: "lm_head", "layers.0",
    "*_proj". Every weight is checked before any is changed, so an error leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    default = find_format(format)
    formats = {pattern: find_format(name) for pattern, name in (overrides or {}).items()}
    skip = (skip,) if isinstance(skip, str) else tuple(skip)
    matrices = find_matrices(model)
    for pattern in (*skip, *formats):
        if not any(matrix.matches(pattern) for matrix in matrices):
            warnings.warn(f"{pattern!r} matches no layer of this model", stacklevel=2)

    decisions = []
    for matrix in matrices:
        chosen = next((f for pattern, f in formats.items() if matrix.matches(pattern)), default)
        asked = next((f"matches {p!r} in `skip`" for p in skip if matrix.matches(p)), None)
        skipped = asked or find_obstacle(model, matrix, chosen)
        if skipped is None:
            name = f"{matrix.uses[0].name}.weight".lstrip(".")
            check_encodable(matrix.parameter, chosen, name)
        decisions.append((matrix, chosen, skipped))

    bytes_before = parameter_bytes(model)
    steps = tqdm(decisions, f"Quantising to {default.name}", unit=" matrices", disable=not progress)
    layers = tuple(_pack_and_report(*decision) for decision in steps)
    return QuantizationReport(layers, bytes_before, parameter_bytes(model))
