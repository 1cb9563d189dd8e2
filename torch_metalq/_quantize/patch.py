"""Turns a model's float layers into packed ones, in place, and back.

`quantize_model` encodes the weights. A loader whose weights come packed calls `reserve_packed`,
fills the parameters, and calls `adopt_packed`.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._formats import Format, check_encodable, encode, find_format
from .._formats.recipes import DEFAULT_RECIPE
from .._nn.dense import QuantLinear, is_conv1d, packed_conv1d_class, packed_embedding_class
from .._nn.moe import QuantMoE, float_experts, packed_experts_class
from .._nn.packed_module import PackedModule, change_class, frozen
from .._ops.rows import dequantize
from .plan import Decision, QuantizationReport, plan_packing
from .survey import Matrix, Use, find_matrices

# Called with each model that has been packed. This is how transformers learns to save one.
AFTER_PACKING: list[Callable[[nn.Module], None]] = []


def _make_packed(module: nn.Module, formats: Mapping[str, Format], dtype: torch.dtype) -> None:
    """The parameters that `formats` names already hold their packed bytes."""
    float_class: type = type(module)
    if experts := float_experts(module):
        activation = experts.fused_activation()
        change_class(module, packed_experts_class(float_class))
        assert isinstance(module, QuantMoE)
        module._fused_activation = activation
    elif isinstance(module, nn.Embedding):
        change_class(module, packed_embedding_class(float_class))
    elif is_conv1d(float_class):
        change_class(module, packed_conv1d_class(float_class))
    else:
        change_class(module, QuantLinear)
    assert isinstance(module, PackedModule)
    for name, format in formats.items():
        module._hold(name, module._packed(name), format, dtype)


def _pack(step: list[Decision], importance: Mapping[Matrix, Tensor]) -> None:
    dtype = step[0].matrix.parameter.dtype
    packed = [frozen(encode(d.matrix.rows, d.format, importance.get(d.matrix))) for d in step]
    for decision, parameter in zip(step, packed, strict=True):
        for use in decision.matrix.uses:
            use.module._parameters[use.parameter_name] = parameter
    formats = {d.matrix.uses[0].parameter_name: d.format for d in step}
    for module in {use.module for use in step[0].matrix.uses}:
        _make_packed(module, formats, dtype)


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
    for caution in plan.cautions():
        warnings.warn(caution, stacklevel=2)

    title = f"Quantising to {format.lower()}"
    try:
        for step in tqdm(plan.steps, title, unit=" layers", disable=not progress):
            _pack(step, plan.importance)
    finally:
        for notify in AFTER_PACKING:
            notify(model)
    return plan.report(model)


def reserve_packed(model: nn.Module, formats: Mapping[str, str]) -> dict[str, Format]:
    """Ready a model on meta for weights that arrive packed. Modules keep their class.

    Each matrix that `formats` names by key gets its packed shape. Returns the format of every
    such key, and of those tied to one.
    """
    reserved = {}
    for matrix in find_matrices(model):
        name = next((formats[use.key] for use in matrix.uses if use.key in formats), None)
        if name is None:
            continue
        format = find_format(name)
        size = (*matrix.shape[:-1], format.row_bytes(matrix.shape[-1]))
        placeholder = frozen(torch.empty(size, dtype=torch.uint8, device="meta"))
        for use in matrix.uses:
            use.module._parameters[use.parameter_name] = placeholder
            reserved[use.key] = format
    return reserved


def adopt_packed(
    model: nn.Module, formats: Mapping[str, Format], dtypes: Mapping[str, torch.dtype]
) -> None:
    """Make a packed layer of each module in which a parameter that `formats` names is uint8."""
    for module_name, module in model.named_modules():
        keys = {name: Use(module_name, module, name).key for name in module._parameters}
        own = {
            name: formats[key]
            for name, key in keys.items()
            if key in formats and module.get_parameter(name).dtype == torch.uint8
        }
        if own:
            _make_packed(module, own, dtypes[keys[next(iter(own))]])


def _float_class(name: str, module: PackedModule) -> type:
    known: type | None = getattr(module, "_float_class", None)
    plain = (kind for kind in (nn.Linear, nn.Embedding) if isinstance(module, kind))
    if found := known or next(plain, None):
        return found
    raise TypeError(f"{name} is a QuantMoE that was made directly, so it has no float class")


def unpack_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Give every packed layer its float class and decoded weights. Tied weights stay tied."""
    modules = {
        module: _float_class(name, module)
        for name, module in model.named_modules()
        if isinstance(module, PackedModule)
    }
    # A packed parameter is freed once its last user is unpacked, so its id is taken beforehand.
    ids = {(m, name): id(m._packed(name)) for m in modules for name in m._formats}
    # Beside an adapter, the other parameters are frozen, and these should stay so.
    trains = all(p.requires_grad for p in model.parameters() if p.is_floating_point())
    decoded: dict[int, nn.Parameter] = {}
    for module, float_class in modules.items():
        for name, format in module._formats.items():
            if (key := ids[module, name]) not in decoded:
                values = dequantize(module._packed(name), format, dtype or module._dtype)
                is_transposed = getattr(module, "is_transposed", False)
                values = values.mT.contiguous() if is_transposed else values
                decoded[key] = nn.Parameter(values, trains)
        for name in module._formats:
            module._parameters[name] = decoded[ids[module, name]]
        for attribute in ("_formats", "_dtype", "_fused_activation"):
            module.__dict__.pop(attribute, None)
        change_class(module, float_class)
