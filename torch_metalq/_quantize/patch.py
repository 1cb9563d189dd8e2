"""Turns a model's float layers into packed ones, in place, and back.

`quantize_model` encodes the weights. A loader whose weights come packed calls `reserve_packed`,
fills the parameters, and calls `adopt_packed`.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.amounts import Amount
from .._base.text import format_bytes
from .._formats import Format, check_encodable, encode, find_format
from .._formats.recipes import DEFAULT_RECIPE
from .._nn.dense import QuantLinear, packed_embedding_class, packed_linear_class
from .._nn.float_experts import float_experts
from .._nn.moe import QuantMoE, packed_experts_class
from .._nn.packed_module import PackedModule, change_class, float_class_of, frozen, make_float
from .._nn.weight_view import WeightView
from .._ops.checks import check_float_dtype
from .calibration import calibration_windows
from .feedback import pack_with_feedback
from .plan import Decision, PackingPlan, QuantizationReport, plan_packing, quiet_plan
from .sensitivity import measure_damages
from .sizing import Size, recipe_or_size
from .survey import Matrix, Use, find_matrices
from .survival import lost_changes, note_decoded

# Called with each model that has been packed. This is how transformers learns to save one.
AFTER_PACKING: list[Callable[[nn.Module], None]] = []
# And with one whose weights were encoded just now, which `fuse` does not repeat.
AFTER_ENCODING: list[Callable[[nn.Module], None]] = []


class Encoded(dict[str, tuple[Format, Tensor]]):
    """By state-dict key, a format and the bytes in it."""

    def __deepcopy__(self, _: Any) -> "Encoded":
        # It travels in a config, of which transformers makes several copies.
        return self


def completely(change: Callable[[], object]) -> None:
    """Make a quick change that is safe to repeat, and finish it even if Ctrl-C lands within."""
    try:
        change()
    except BaseException:
        change()
        raise


def _packed_class(module: nn.Module) -> type:
    float_class: type = type(module)
    if float_experts(module):
        return packed_experts_class(float_class)
    if isinstance(module, nn.Embedding):
        return packed_embedding_class(float_class)
    return packed_linear_class(float_class)


def _make_packed(
    classes: Mapping[nn.Module, type],
    weights: Mapping[str, tuple[nn.Parameter, Format]],
    dtype: torch.dtype,
) -> None:
    """The modules share these weights."""
    for module, packed_class in classes.items():
        change_class(module, packed_class)
        assert isinstance(module, PackedModule)
        for name, (packed, format) in weights.items():
            module._hold(name, packed, format, dtype)
        if isinstance(module, QuantMoE):
            module._find_fused_gate()


def _install(step: list[Decision], packed: Mapping[Matrix, Tensor]) -> None:
    weights = {}
    for decision in step:
        matrix = decision.matrix
        blocks = frozen(packed[matrix].to(matrix.parameter.device))
        weights[matrix.uses[0].parameter_name] = blocks, decision.format
    classes = {use.module: _packed_class(use.module) for use in step[0].matrix.uses}
    completely(partial(_make_packed, classes, weights, step[0].matrix.parameter.dtype))


def _pack(step: list[Decision], importance: Mapping[Matrix, Tensor]) -> None:
    packed = {d.matrix: encode(d.matrix.rows, d.format, importance.get(d.matrix)) for d in step}
    _install(step, packed)


def _pack_all(
    model: nn.Module, plan: PackingPlan, windows: Tensor | None, title: str, progress: bool
) -> None:
    def notify() -> None:
        for listener in (*AFTER_PACKING, *AFTER_ENCODING):
            listener(model)

    # As in `completely`. A `finally` block could itself be interrupted.
    try:
        steps = plan.steps
        if windows is not None and steps:
            steps = pack_with_feedback(model, plan, windows, _install, progress)
        for step in tqdm(steps, title, unit=" layers", disable=not (progress and steps)):
            _pack(step, plan.importance)
        notify()
    except BaseException:
        notify()
        raise


def quantize_model(
    model: nn.Module,
    format: str = DEFAULT_RECIPE,
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
    *,
    size: Amount | None = None,
    calibration: str | Tensor | None = None,
    tokenizer: Any = None,
    progress: bool = False,
) -> QuantizationReport:
    """Pack every Linear, Embedding and experts module in place, and report on each matrix.

    `format` names a format, or a recipe that gives sensitive matrices more bits. `skip` lists
    layers to leave in float, and `overrides` gives others another format or recipe (the first match
    wins). Both take globs over whole parts of a layer's name: "lm_head", "layers.0", "*_proj".
    `importance` is the result of `calibrate` or `read_imatrix`, or the path of an imatrix file.

    `size`, such as "8GB", takes the place of `format`. Each matrix then gets the format that does
    the least damage for its bytes, and all the parameters together take no more than that.

    `calibration` gives a closer model than importance does, by error feedback. It is a text, with
    its `tokenizer`, or token ids of shape `[windows, tokens]`.

    Arguments and weights are checked first, so an error in those leaves the model as it was.
    After an interruption each layer is whole, and the same call finishes the job.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if calibration is not None and importance is not None:
        raise ValueError("give `calibration` or `importance`, not both")
    windows = None if calibration is None else calibration_windows(model, calibration, tokenizer)
    choice, skip = recipe_or_size(format, size), [skip] if isinstance(skip, str) else list(skip)
    if isinstance(choice, Size) and windows is not None:
        # One that cannot be reached is refused before the long work.
        quiet_plan(model, choice, skip, overrides)
        damages = measure_damages(model, skip, overrides, windows, progress)
        choice = replace(choice, measured=damages)
    plan = plan_packing(model, choice, skip, overrides, importance)
    plan.check_not_repacking()
    plan.check_encoders()
    for decision in plan.to_pack:
        check_encodable(decision.matrix.rows, decision.format, decision.matrix.uses[0].key)
    for caution in (*plan.cautions(is_calibrated=windows is not None), *lost_changes(plan)):
        warnings.warn(caution, stacklevel=2)

    target = format_bytes(choice.most) if isinstance(choice, Size) else choice.lower()
    _pack_all(model, plan, windows, f"Quantising to {target}", progress)
    return plan.report(model)


def encode_calibrated(
    model: nn.Module, plan: PackingPlan, windows: Tensor, progress: bool = False
) -> Encoded:
    """What `quantize_model` would give each matrix that the windows reach, on the host.

    The model is left in float, and only the latest layer's bytes are ever on its device. So a layer
    that is called again later then runs in float, which changes the others' bytes a little.
    """
    encoded = Encoded()

    def install(step: list[Decision], packed: Mapping[Matrix, Tensor]) -> None:
        latest.close()
        floats: dict[Use, Any] = {use: d.matrix.parameter for d in step for use in d.matrix.uses}
        latest.callback(_make_float, {use.module: type(use.module) for use in floats}, floats)
        encoded.update({u.key: (d.format, packed[d.matrix]) for d in step for u in d.matrix.uses})
        _install(step, packed)

    with ExitStack() as latest:
        pack_with_feedback(model, plan, windows, install, progress)
    return encoded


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
            name: (module.get_parameter(name), formats[key])
            for name, key in keys.items()
            if key in formats and module.get_parameter(name).dtype == torch.uint8
        }
        if own:
            _make_packed({module: _packed_class(module)}, own, dtypes[keys[next(iter(own))]])


def adopt_tilings(model: nn.Module, tilings: Mapping[str, tuple[int, int]]) -> None:
    """Tell the packed linear layers with these keys that their columns are tiled."""
    layers = {f"{name}.weight": module for name, module in model.named_modules()}
    for key, (groups, heads_per_group) in tilings.items():
        layer = layers.get(key)
        if not isinstance(layer, QuantLinear) or layer.in_features % (groups * heads_per_group):
            raise ValueError(
                f"{key} is said to be tiled, but is not a packed linear layer whose input can be "
                f"{groups} groups of {heads_per_group} heads"
            )
        layer._tiled_as = (groups, heads_per_group)


def _make_float(classes: Mapping[nn.Module, type], weights: Mapping[Use, nn.Parameter]) -> None:
    for use, weight in weights.items():
        use.module._parameters[use.parameter_name] = weight
    for module, float_class in classes.items():
        make_float(module, float_class)


def _sharing_groups(model: nn.Module) -> list[list[list[Use]]]:
    """The uses of each packed parameter, in groups that have no module in common."""
    by_parameter: dict[int, list[Use]] = {}
    views = []
    for module_name, module in model.named_modules():
        for name, parameter in module._parameters.items():
            use = Use(module_name, module, name)
            if use.format is not None:
                by_parameter.setdefault(id(parameter), []).append(use)
            elif isinstance(parameter, WeightView):
                # A float layer that was tied to a packed one.
                views.append((id(parameter.packed), use))
    for key, use in views:
        by_parameter.get(key, []).append(use)
    groups: dict[nn.Module, list[list[Use]]] = {}
    for uses in by_parameter.values():
        group = [uses]
        for use in uses:
            group += [other for other in groups.get(use.module, ()) if other not in group]
        groups |= {use.module: group for shared in group for use in shared}
    return list({id(group): group for group in groups.values()}.values())


def unpack_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Give every packed layer its float class and decoded weights. Tied weights stay tied.

    After an interruption or a lack of memory each layer is whole, and the model still runs.
    """
    classes: dict[nn.Module, type] = {
        module: float_class_of(module, name)
        for name, module in model.named_modules()
        if isinstance(module, PackedModule)
    }
    # Beside an adapter, the other parameters are frozen, and these should stay so.
    floats = (p for p in model.parameters() if p.is_floating_point())
    trains = all(p.requires_grad or isinstance(p, WeightView) for p in floats)
    if dtype is not None:
        check_float_dtype(dtype, "dtype")
        completely(partial(model.to, dtype))
    for group in _sharing_groups(model):
        weights: dict[Use, nn.Parameter] = {}
        for uses in group:
            holder: Any = uses[0].module
            weight = nn.Parameter(holder._decoded(uses[0].parameter_name), trains)
            note_decoded(uses[0], weight.mT if holder._is_transposed else weight)
            weights |= dict.fromkeys(uses, weight)
        changing = {use.module: classes[use.module] for use in weights if use.module in classes}
        completely(partial(_make_float, changing, weights))
