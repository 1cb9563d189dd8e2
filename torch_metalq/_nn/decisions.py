"""What will become of each matrix. Nothing here reads a weight's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from .._formats import Format
from .._formats.recipes import Recipe, find_roles, fitting_format
from .report import LayerReport
from .survey import Matrix, find_obstacle


@dataclass
class Decision:
    matrix: Matrix
    asked: Format
    # Differs from `asked` where the width does not fill that format's blocks.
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
            instead_of=None if self.skipped or self.format is self.asked else self.asked.name,
        )


def _misfit(format: Format, width: int) -> str:
    problem = f"its width, {width}, does not fill {format.name}'s blocks of {format.block_size}"
    return f"{problem}, or {format._narrow}'s shorter ones" if format._narrow else problem


def decide(
    model: nn.Module,
    matrices: Sequence[Matrix],
    recipe: Recipe,
    skip: Sequence[str],
    overrides: Mapping[str, Recipe],
    values_to_come: bool = False,
) -> list[Decision]:
    roles = find_roles(use.key for matrix in matrices for use in matrix.uses)
    decisions = []
    for matrix in matrices:
        chosen = next((r for pattern, r in overrides.items() if matrix.matches(pattern)), recipe)
        asked = chosen.format_for(role for use in matrix.uses for role in roles[use.key])
        width = matrix.shape[-1]
        format = fitting_format(asked, width)
        skipped = (
            next((f"matches {p!r} in `skip`" for p in skip if matrix.matches(p)), None)
            or find_obstacle(model, matrix, values_to_come)
            or (None if format else _misfit(asked, width))
        )
        decisions.append(Decision(matrix, asked, format or asked, skipped, matrix.parameter.nbytes))
    return decisions


def into_steps(decisions: list[Decision]) -> list[list[Decision]]:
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
