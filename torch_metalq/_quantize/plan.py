"""Decides the format of each matrix before any is changed, and reports what became of it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from .._base.text import format_bytes, format_names, format_table
from .._formats import FORMATS, Format, check_has_encoder, check_importance, wants_importance
from .._formats.recipes import Recipe, Role, find_recipe, find_roles, fitting_format
from .imatrix import read_imatrix
from .sizing import Size, choose_formats, damages_of, packed_bytes
from .survey import (
    PACKED_OBSTACLE,
    ROUTER_OBSTACLE,
    Matrix,
    find_matrices,
    find_obstacle,
    parameter_bytes,
)

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class LayerReport:
    """One matrix. A tied one has a single entry, under its first name."""

    name: str
    shape: tuple[int, ...]
    # None where the matrix is still in float.
    format: str | None
    bytes_before: int
    bytes_after: int
    # Why this call left it alone.
    skipped: str | None = None
    tied: tuple[str, ...] = ()
    # The format that was asked for, where the width does not fill its blocks.
    instead_of: str | None = None


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The totals count every parameter of the model once, norms and biases too."""

    layers: tuple[LayerReport, ...]
    bytes_before: int
    bytes_after: int

    def summary(self) -> str:
        packed = sum(layer.format is not None for layer in self.layers)
        narrow = sum(layer.instead_of is not None for layer in self.layers)
        earlier = sum(bool(layer.format and layer.skipped) for layer in self.layers)
        counts = {"in another format, to fit their width": narrow, "before this call": earlier}
        notes = "; ".join(f"{count} {what}" for what, count in counts.items() if count)
        note = f" ({notes})" if notes else ""
        return (
            f"{packed} of {len(self.layers)} matrices packed{note}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        )

    def __repr__(self) -> str:
        table = [("layer", "shape", "format", "before", "after", "note")]
        for layer in self.layers:
            notes = [f"tied to {', '.join(layer.tied)}"] if layer.tied else []
            notes += [f"skipped: {layer.skipped}"] if layer.skipped else []
            if layer.instead_of:
                notes.append(f"its width does not fill {layer.instead_of}'s blocks")
            table.append(
                (
                    layer.name or "(the model)",
                    " x ".join(map(str, layer.shape)),
                    layer.format or "float",
                    format_bytes(layer.bytes_before),
                    format_bytes(layer.bytes_after),
                    "; ".join(notes),
                )
            )
        return f"{format_table(table, '<><>><')}\n{self.summary()}"


def packing_notes(report: QuantizationReport) -> list[str]:
    """What a user should hear without asking for the whole report."""
    # Routers are meant to stay in float.
    left = sum(layer.skipped not in (None, ROUTER_OBSTACLE) for layer in report.layers)
    narrow = sum(layer.instead_of is not None for layer in report.layers)
    counts = {"left in float": left, "in another format, to fit the width": narrow}
    return [
        f"{count} {'matrix' if count == 1 else 'matrices'} {what}"
        for what, count in counts.items()
        if count
    ]


@dataclass
class Decision:
    """What will become of one matrix."""

    matrix: Matrix
    asked: Format
    # Differs from `asked` where the width does not fill that format's blocks.
    format: Format
    skipped: str | None
    bytes_before: int
    # The first pattern that it matches in each of `skip` and `overrides`.
    skip: str | None
    override: str | None

    @property
    def name(self) -> str:
        return self.matrix.uses[0].name or "the model"

    @property
    def is_packed_otherwise(self) -> bool:
        """Whether it came packed, in another format than this call would give it."""
        return self.skip is None and self.matrix.uses[0].format not in (None, self.format.name)

    @property
    def is_meant_to_stay(self) -> bool:
        return self.skip is not None or self.skipped == ROUTER_OBSTACLE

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
            instead_of=None if self.skipped or self.format is self.asked else self.asked.name,
        )


def _misfit(format: Format, width: int) -> str:
    problem = f"its width, {width}, does not fill {format.name}'s blocks of {format.block_size}"
    return f"{problem}, or {format._narrow}'s shorter ones" if format._narrow else problem


def _roles(matrices: Sequence[Matrix]) -> dict[Matrix, set[Role]]:
    """A tied matrix has those of all its names."""
    by_key = find_roles(use.key for matrix in matrices for use in matrix.uses)
    return {m: {role for use in m.uses for role in by_key[use.key]} for m in matrices}


def _decide(
    model: nn.Module,
    roles: Mapping[Matrix, set[Role]],
    recipe: Recipe,
    skip: Sequence[str],
    overrides: Mapping[str, Recipe],
    values_to_come: bool,
) -> list[Decision]:
    decisions = []
    for matrix in roles:
        override = next(filter(matrix.matches, overrides), None)
        skipping = next(filter(matrix.matches, skip), None)
        chosen = recipe if override is None else overrides[override]
        asked = chosen.format_for(roles[matrix])
        format = fitting_format(asked, matrix.width)
        skipped = (
            (None if skipping is None else f"matches {skipping!r} in `skip`")
            or find_obstacle(model, matrix, values_to_come)
            or (None if format else _misfit(asked, matrix.width))
        )
        size = matrix.parameter.nbytes
        decisions.append(
            Decision(matrix, asked, format or asked, skipped, size, skipping, override)
        )
    return decisions


def _into_steps(decisions: list[Decision]) -> list[list[Decision]]:
    """An experts module's two matrices are packed together or not at all."""
    steps: dict[object, list[Decision]] = {}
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


def _importance_of(matrix: Matrix, importance: Mapping[str, Tensor]) -> Tensor | None:
    keys = [use.key for use in matrix.uses if use.key in importance]
    if not keys:
        return None
    for key in keys:
        check_importance(importance[key], matrix.rows, key)
    each = torch.broadcast_tensors(*(importance[key].detach().cpu().float() for key in keys))
    values = torch.stack(each).mean(0)
    if matrix.is_table and len(matrix.uses) > 1:
        # A tied head is also looked up, and then every column counts the same.
        return values + values.mean()
    return values


def _match_importance(
    matrices: Sequence[Matrix], importance: Mapping[str, Tensor] | None
) -> dict[Matrix, Tensor]:
    if importance is None:
        return {}
    if not isinstance(importance, Mapping):
        raise TypeError(
            "importance must map parameter names to tensors, or be the path of an imatrix file, "
            f"got {type(importance).__name__}"
        )
    known = [use.key for matrix in matrices for use in matrix.uses]
    keys = set(known)
    strays = [str(name) for name in importance if name not in keys]
    if len(strays) == len(importance):
        raise ValueError(
            f"the importance has {format_names(strays) or 'no entries'}, and so nothing for this "
            f"model, whose matrices are {format_names(known)}"
        )
    floats = (matrix for matrix in matrices if matrix.uses[0].format is None)
    found = {m: values for m in floats if (values := _importance_of(m, importance)) is not None}
    if strays:
        message = f"the importance of {format_names(strays)} matches no matrix of this model"
        warnings.warn(message, stacklevel=3)
    return found


def is_ternary(weight: Tensor) -> bool:
    """Whether each block of some evenly spaced rows holds only 0, d and -d."""
    rows = weight.detach()[..., :: max(1, weight.shape[-2] // _SAMPLED_ROWS), :]
    sizes = rows.float().abs().unflatten(-1, (-1, FORMATS["q2_0"].block_size))
    largest = sizes.amax(-1, keepdim=True)
    return bool((sizes.minimum(largest - sizes) <= 0.01 * largest).all())


def q2_0_caution(not_ternary: Sequence[str]) -> str:
    return (
        "q2_0 is for models trained with ternary weights, and will ruin weights that are not: "
        f"{format_names(not_ternary)}. At about this size, try iq2_m with importance."
    )


def _with_reasons(decisions: Sequence[Decision]) -> str:
    names: dict[str | None, list[str]] = {}
    for decision in decisions:
        names.setdefault(decision.skipped, []).append(decision.name)
    return "; ".join(f"{format_names(each)} ({reason})" for reason, each in names.items())


def _left_out(request: str, addressed: Sequence[Decision]) -> Iterator[str]:
    """Silent about routers and `skip` if the request serves others: it may well cover them too."""
    left = [d for d in addressed if d.skipped]
    if len(left) < len(addressed):
        left = [d for d in left if not d.is_meant_to_stay]
    if left:
        yield f"{request} has no effect on {_with_reasons(left)}"


def _unmet_requests(
    decisions: Sequence[Decision],
    skip: Iterable[str],
    overrides: Iterable[str],
    importance: Mapping[str, Tensor],
) -> Iterator[str]:
    for pattern in (*skip, *overrides):
        if not any(d.matrix.matches(pattern) for d in decisions):
            yield f"{pattern!r} matches no layer of this model"
    if names := [d.name for d in decisions if d.skip is not None and d.matrix.uses[0].format]:
        yield f"`skip` cannot leave in float what is already packed: {format_names(names)}"
    for pattern in overrides:
        won = [d for d in decisions if d.override == pattern]
        if not won and any(d.matrix.matches(pattern) for d in decisions):
            yield f"the override {pattern!r} has no effect, since earlier ones match all its layers"
        unmet = [d for d in won if d.skipped != PACKED_OBSTACLE or d.is_packed_otherwise]
        yield from _left_out(f"the override {pattern!r}", unmet)
    weighed = [d for d in decisions if any(use.key in importance for use in d.matrix.uses)]
    yield from _left_out("the importance", weighed)


def _repacking(decisions: Sequence[Decision]) -> str | None:
    names = [
        f"{d.name} ({d.matrix.uses[0].format}, not {d.format.name})"
        for d in decisions
        if d.is_packed_otherwise
    ]
    advice = "Start from the float model, or call model.dequantize() first."
    return f"packed layers keep their format: {format_names(names)}. {advice}" if names else None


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

    @property
    def bytes_after(self) -> int:
        saved = (d.bytes_before - packed_bytes(d.matrix, d.format) for d in self.to_pack)
        return self.bytes_before - sum(saved)

    @property
    def formats(self) -> dict[str, Format]:
        """By state-dict key."""
        return {use.key: d.format for d in self.to_pack for use in d.matrix.uses}

    def check_encoders(self) -> None:
        for decision in self.decisions:
            if decision.skipped != PACKED_OBSTACLE and not decision.is_meant_to_stay:
                check_has_encoder(decision.asked, decision.name)

    def check_not_repacking(self) -> None:
        if not self.steps and (problem := _repacking(self.decisions)):
            raise ValueError(f"nothing is left to pack, and {problem}")

    def cautions(self, is_calibrated: bool = False) -> Iterator[str]:
        """What will be left undone, and formats that cost more than their user may expect."""
        if problem := _repacking(self.decisions):
            yield problem
        if not self.steps and not any(d.matrix.uses[0].format for d in self.decisions):
            yield f"nothing will be packed: {_with_reasons(self.decisions) or 'it has no matrix'}"
        ternary = (d.matrix for d in self.to_pack if d.format.name == "q2_0")
        if names := [m.uses[0].name for m in ternary if not (m.rows.is_meta or is_ternary(m.rows))]:
            yield q2_0_caution(names)
        needy = (d.matrix for d in self.to_pack if wants_importance(d.format) and not is_calibrated)
        if names := [
            m.uses[0].name for m in needy if m.takes_activations and m not in self.importance
        ]:
            yield (
                "the IQ2 formats can lose much more without importance, and there is none for "
                f"{format_names(names)}. Pass `calibration` or `importance`, or on the "
                "command line, --calibrate or --imatrix."
            )

    def report(self, model: nn.Module) -> QuantizationReport:
        layers = tuple(decision.report() for decision in self.decisions)
        return QuantizationReport(layers, self.bytes_before, parameter_bytes(model))


def _fit(plan: PackingPlan, roles: Mapping[Matrix, set[Role]], size: Size) -> None:
    """Overrides hold, and so do a tower's 8 bits, since no text says what its errors cost."""
    free = {
        d.matrix: d
        for d in plan.to_pack
        if d.override is None and Role.TOWER not in roles[d.matrix]
    }
    fixed = plan.bytes_after - sum(packed_bytes(d.matrix, d.format) for d in plan.to_pack)
    fixed += sum(size.bytes_of(d.matrix, d.format) for d in plan.to_pack if d.matrix not in free)
    damages = damages_of({matrix: roles[matrix] for matrix in free}, size)
    for matrix, format in choose_formats(damages, size, fixed).items():
        free[matrix].asked = free[matrix].format = format


def plan_packing(
    model: nn.Module,
    format: str | Size,
    skip: Iterable[str],
    overrides: Mapping[str, str] | None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None,
    values_to_come: bool = False,
) -> PackingPlan:
    """`values_to_come` is for a model on the meta device that is about to be loaded."""
    recipe = find_recipe("q8_0" if isinstance(format, Size) else format)
    recipes = {pattern: find_recipe(name) for pattern, name in (overrides or {}).items()}
    skip = (skip,) if isinstance(skip, str) else tuple(skip)
    matrices = find_matrices(model)
    if isinstance(importance, str | os.PathLike):
        importance = read_imatrix(importance, model)
    by_matrix = _match_importance(matrices, importance)
    roles = _roles(matrices)
    decisions = _decide(model, roles, recipe, skip, recipes, values_to_come)
    steps = [step for step in _into_steps(decisions) if not step[0].skipped]
    plan = PackingPlan(decisions, steps, by_matrix, parameter_bytes(model))
    if isinstance(format, Size):
        _fit(plan, roles, format)
    for message in _unmet_requests(decisions, skip, recipes, importance or {}):
        warnings.warn(message, stacklevel=3)
    return plan


def quiet_plan(
    model: nn.Module, format: str | Size, skip: Iterable[str], overrides: Mapping[str, str] | None
) -> PackingPlan:
    """For a look ahead. The plan that is carried out gives the warnings."""
    with warnings.catch_warnings(action="ignore"):
        return plan_packing(model, format, skip, overrides, None, values_to_come=True)
