"""Choices of format that work, but will cost the model more than its user may expect."""

from collections.abc import Container, Iterator, Sequence

from torch import Tensor

from .._base.text import format_names
from .._formats import FORMATS, wants_importance
from .decisions import Decision
from .importance import takes_activations
from .survey import Matrix

_SAMPLED_ROWS = 64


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


def find_cautions(decisions: Sequence[Decision], calibrated: Container[Matrix]) -> Iterator[str]:
    """At most one message of each kind."""
    not_ternary = [
        d.matrix.uses[0].name
        for d in decisions
        if d.format.name == "q2_0" and not d.matrix.rows.is_meta and not is_ternary(d.matrix.rows)
    ]
    if not_ternary:
        yield q2_0_caution(not_ternary)
    uncalibrated = [
        d.matrix.uses[0].name
        for d in decisions
        if wants_importance(d.format) and takes_activations(d.matrix) and d.matrix not in calibrated
    ]
    if uncalibrated:
        yield (
            "the IQ2 formats can lose much more without importance, and there is none for "
            f"{format_names(uncalibrated)}. Pass importance=calibrate(...), or on the command "
            "line, --calibrate or --imatrix."
        )
