"""Packs a model's weights in place."""

import os
import warnings
from collections.abc import Iterable, Mapping
from itertools import chain

from torch import Tensor, nn
from tqdm.auto import tqdm

from .._formats import Format, check_encodable, encode
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .cautions import find_cautions
from .decisions import Decision, decide, into_steps
from .embedding import packed_embedding_class
from .float_experts import FloatExperts
from .imatrix import read_imatrix
from .importance import match_importance
from .linear import QuantLinear
from .moe import QuantMoE, packed_experts_class
from .packed_module import PackedModule, frozen
from .report import QuantizationReport
from .survey import Matrix, find_matrices, parameter_bytes


# Modules change class rather than being replaced, so hooks and references to them hold.
def _pack_matrix(matrix: Matrix, format: Format, importance: Tensor | None) -> None:
    dtype = matrix.parameter.dtype
    packed = frozen(encode(matrix.parameter, format, importance))
    for module in {use.module for use in matrix.uses}:
        if isinstance(module, nn.Embedding):
            float_class: type = type(module)
            module.__class__ = packed_embedding_class(float_class)
        else:
            module.__class__ = QuantLinear
        assert isinstance(module, PackedModule)
        module._hold("weight", packed, format, dtype)


def _pack_experts(
    experts: FloatExperts, step: list[Decision], importance: Mapping[Matrix, Tensor]
) -> None:
    module, dtype = experts.module, step[0].matrix.parameter.dtype
    activation = experts.fused_activation()
    packed = [frozen(encode(d.matrix.rows, d.format, importance.get(d.matrix))) for d in step]
    float_class: type = type(module)
    module.__class__ = packed_experts_class(float_class)
    assert isinstance(module, QuantMoE)
    module._fused_activation = activation
    for decision, parameter in zip(step, packed, strict=True):
        module._hold(decision.matrix.uses[0].parameter_name, parameter, decision.format, dtype)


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
    recipe = find_recipe(format)
    recipes = {pattern: find_recipe(name) for pattern, name in (overrides or {}).items()}
    skip = (skip,) if isinstance(skip, str) else tuple(skip)
    matrices = find_matrices(model)
    for pattern in (*skip, *recipes):
        if not any(matrix.matches(pattern) for matrix in matrices):
            warnings.warn(f"{pattern!r} matches no layer of this model", stacklevel=2)
    if isinstance(importance, str | os.PathLike):
        importance = read_imatrix(importance, model)
    by_matrix = match_importance(matrices, importance)

    decisions = decide(model, matrices, recipe, skip, recipes)
    steps = [step for step in into_steps(decisions) if not step[0].skipped]
    to_pack = list(chain.from_iterable(steps))
    for decision in to_pack:
        check_encodable(decision.matrix.rows, decision.format, decision.matrix.uses[0].key)
    for caution in find_cautions(to_pack, by_matrix):
        warnings.warn(caution, stacklevel=2)

    bytes_before = parameter_bytes(model)
    for step in tqdm(steps, f"Quantising to {recipe.name}", unit=" layers", disable=not progress):
        matrix = step[0].matrix
        if experts := matrix.experts:
            _pack_experts(experts, step, by_matrix)
        else:
            _pack_matrix(matrix, step[0].format, by_matrix.get(matrix))
    layers = tuple(decision.report() for decision in decisions)
    return QuantizationReport(layers, bytes_before, parameter_bytes(model))
