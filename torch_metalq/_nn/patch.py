"""Packs a model's weights in place."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from torch import nn
from tqdm.auto import tqdm

from .._formats import Format, check_encodable, encode, find_format
from .embedding import packed_embedding_class
from .float_experts import FloatExperts
from .linear import QuantLinear
from .moe import QuantMoE, packed_experts_class
from .packed_module import PackedModule, frozen
from .report import LayerReport, QuantizationReport
from .survey import Matrix, find_matrices, find_obstacle, parameter_bytes


@dataclass
class _Decision:
    matrix: Matrix
    format: Format
    skipped: str | None
    bytes_before: int

    def report(self) -> LayerReport:
        first, *others = self.matrix.uses
        return LayerReport(
            name=first.name,
            shape=tuple(getattr(first.module, first.parameter_name).shape),
            format=first.format,
            bytes_before=self.bytes_before,
            bytes_after=self.matrix.parameter.nbytes,
            skipped=self.skipped,
            tied=tuple(use.name for use in others),
        )


def _into_steps(decisions: list[_Decision]) -> list[list[_Decision]]:
    """An experts module's two matrices are packed together or not at all."""
    steps: dict[object, list[_Decision]] = {}
    for decision in decisions:
        experts = decision.matrix.experts
        steps.setdefault(experts.module if experts else id(decision), []).append(decision)
    for step in steps.values():
        left = next((d.matrix.uses[0].parameter_name for d in step if d.skipped), None)
        if step[0].matrix.experts and len(step) != 2:
            left = "the other matrix"
        for decision in step:
            if left and not decision.skipped:
                decision.skipped = f"{left} of these experts stays in float"
    return list(steps.values())


# Modules change class rather than being replaced, so hooks and references to them hold.
def _pack_matrix(matrix: Matrix, format: Format) -> None:
    dtype = matrix.parameter.dtype
    packed = frozen(encode(matrix.parameter, format))
    for module in {use.module for use in matrix.uses}:
        if isinstance(module, nn.Embedding):
            float_class: type = type(module)
            module.__class__ = packed_embedding_class(float_class)
        else:
            module.__class__ = QuantLinear
        assert isinstance(module, PackedModule)
        module._hold("weight", packed, format, dtype)


def _pack_experts(experts: FloatExperts, step: list[_Decision]) -> None:
    module, dtype = experts.module, step[0].matrix.parameter.dtype
    activation = experts.fused_activation()
    packed = [frozen(encode(decision.matrix.rows, decision.format)) for decision in step]
    float_class: type = type(module)
    module.__class__ = packed_experts_class(float_class)
    assert isinstance(module, QuantMoE)
    module._fused_activation = activation
    for decision, parameter in zip(step, packed, strict=True):
        module._hold(decision.matrix.uses[0].parameter_name, parameter, decision.format, dtype)


def quantize_model(
    model: nn.Module,
    format: str,
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    *,
    progress: bool = False,
) -> QuantizationReport:
    """Pack every Linear, Embedding and experts module in place, and report on each matrix.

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
        decisions.append(_Decision(matrix, chosen, skipped, matrix.parameter.nbytes))
    steps = [step for step in _into_steps(decisions) if not step[0].skipped]
    for decision in chain.from_iterable(steps):
        first = decision.matrix.uses[0]
        name = f"{first.module_name}.{first.parameter_name}".lstrip(".")
        check_encodable(decision.matrix.rows, decision.format, name)

    bytes_before = parameter_bytes(model)
    for step in tqdm(steps, f"Quantising to {default.name}", unit=" layers", disable=not progress):
        if experts := step[0].matrix.experts:
            _pack_experts(experts, step)
        else:
            _pack_matrix(step[0].matrix, step[0].format)
    layers = tuple(decision.report() for decision in decisions)
    return QuantizationReport(layers, bytes_before, parameter_bytes(model))
