"""Packs a model's weights in place."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn
from tqdm.auto import tqdm

from .._formats import check_encodable, encode
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .cautions import find_cautions
from .classes import make_packed
from .decisions import Decision, decide, into_steps
from .imatrix import read_imatrix
from .importance import match_importance
from .packed_module import frozen
from .report import QuantizationReport
from .survey import Matrix, find_matrices, parameter_bytes

# Called with each model that has been packed. This is how transformers learns to save one.
AFTER_PACKING: list[Callable[[nn.Module], None]] = []


@dataclass(frozen=True)
class PackingPlan:
    decisions: list[Decision]
    # Those that are not skipped, in groups that change one module together.
    steps: list[list[Decision]]
    importance: dict[Matrix, Tensor]
    bytes_before: int

    @property
    def to_pack(self) -> list[Decision]:
        return list(chain.from_iterable(self.steps))

    def report(self, model: nn.Module) -> QuantizationReport:
        layers = tuple(decision.report() for decision in self.decisions)
        return QuantizationReport(layers, self.bytes_before, parameter_bytes(model))


def plan_packing(
    model: nn.Module,
    format: str,
    skip: Iterable[str],
    overrides: Mapping[str, str] | None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None,
    values_to_come: bool = False,
) -> PackingPlan:
    """`values_to_come` is for a model on the meta device that is about to be loaded."""
    recipe = find_recipe(format)
    recipes = {pattern: find_recipe(name) for pattern, name in (overrides or {}).items()}
    skip = (skip,) if isinstance(skip, str) else tuple(skip)
    matrices = find_matrices(model)
    for pattern in (*skip, *recipes):
        if not any(matrix.matches(pattern) for matrix in matrices):
            warnings.warn(f"{pattern!r} matches no layer of this model", stacklevel=3)
    if isinstance(importance, str | os.PathLike):
        importance = read_imatrix(importance, model)
    by_matrix = match_importance(matrices, importance)
    decisions = decide(model, matrices, recipe, skip, recipes, values_to_come)
    steps = [step for step in into_steps(decisions) if not step[0].skipped]
    return PackingPlan(decisions, steps, by_matrix, parameter_bytes(model))


def _pack(step: list[Decision], importance: Mapping[Matrix, Tensor]) -> None:
    dtype = step[0].matrix.parameter.dtype
    packed = [frozen(encode(d.matrix.rows, d.format, importance.get(d.matrix))) for d in step]
    for decision, parameter in zip(step, packed, strict=True):
        for use in decision.matrix.uses:
            use.module._parameters[use.parameter_name] = parameter
    formats = {d.matrix.uses[0].parameter_name: d.format for d in step}
    for module in {use.module for use in step[0].matrix.uses}:
        make_packed(module, formats, dtype)


def quantize_model(
    model: nn.Module,
    format: str = DEFAULT_RECIPE,
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
    *,
    progress: bool = False,
) -> QuantizationReport:
    """Pack every Linear, Embedding and experts module in place, and report on each matrix.

    `format` names a format, or a recipe that gives sensitive matrices more bits. `skip` lists
    layers to leave in float, and `overrides` gives others another format or recipe (the first match
    wins). Both take globs over whole parts of a layer's name: "lm_head", "layers.0", "*_proj".
    `importance` is the result of `calibrate` or `read_imatrix`, or the path of an imatrix file.

    Everything is checked before any weight is changed, so an error leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    plan = plan_packing(model, format, skip, overrides, importance)
    for decision in plan.to_pack:
        check_encodable(decision.matrix.rows, decision.format, decision.matrix.uses[0].key)
    for caution in find_cautions(plan.to_pack, plan.importance):
        warnings.warn(caution, stacklevel=2)

    title = f"Quantising to {format.lower()}"
    try:
        for step in tqdm(plan.steps, title, unit=" layers", disable=not progress):
            _pack(step, plan.importance)
    finally:
        for notify in AFTER_PACKING:
            notify(model)
    return plan.report(model)
