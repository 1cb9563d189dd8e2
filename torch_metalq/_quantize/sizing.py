"""Gives each matrix the format that, with the others', does the least damage within a size."""

import heapq
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from .._base.amounts import Amount, parse_size
from .._base.text import format_bytes
from .._formats import FORMATS, Format
from .._formats.recipes import DEFAULT_RECIPE, RECIPES, Role, find_recipe
from .survey import Matrix

# What each format would add to the model's KL, or that times any common factor.
Damages = Mapping[Format, float]
# By state-dict key and format, the bytes that a matrix gains when it is saved. It may lose some.
Growth = Mapping[str, Mapping[str, int]]

# The mean squared error on normal weights of variance 1. Of the other formats that we write, each
# is behind one of these at its size, or is not worth its bytes.
NOISE = {
    FORMATS[name]: noise
    for name, noise in {
        **{"iq2_xxs": 0.109, "iq2_xs": 0.083, "iq2_s": 0.058, "iq3_xxs": 0.032, "iq3_s": 0.017},
        **{"iq4_xs": 0.0055, "iq4_nl": 0.0054, "q4_k": 0.0050, "q5_k": 0.0012, "q6_k": 0.00027},
        **{"q4_1": 0.0049, "q5_0": 0.0016, "q5_1": 0.0012, "q8_0": 0.000023},
    }.items()
}


@dataclass(frozen=True)
class Size:
    """Stands in a recipe's place: the most bytes for all of a model's parameters."""

    most: int
    # By state-dict key, for the matrices that were measured.
    measured: Mapping[str, Damages] = field(default_factory=dict)
    # What counts besides, where the size is that of a file.
    growth: Growth = field(default_factory=dict)

    def bytes_of(self, matrix: Matrix, format: Format) -> int:
        gained = self.growth.get(matrix.uses[0].key, {}).get(format.name, 0)
        return packed_bytes(matrix, format) + gained

    @classmethod
    def settled(cls, formats: Mapping[str, Format]) -> "Size":
        """Gives these formats again, whatever the dtype of the model's other parameters."""
        return cls(sys.maxsize, {key: {format: 0} for key, format in formats.items()})


def recipe_or_size(format: str, size: Amount | Size | None) -> str | Size:
    """From the arguments of those names."""
    if isinstance(size, Size):
        return size
    if size is not None and find_recipe(format).name != DEFAULT_RECIPE:
        raise ValueError("`size` chooses the formats, so give it or `format`, not both")
    return format if size is None else Size(parse_size(size, "size"))


class SizeError(ValueError):
    def __init__(self, size: int, least: int) -> None:
        super().__init__(size, least)
        self.size, self.least = size, least

    def __str__(self) -> str:
        # Rounded up, so that it can be asked for as it is.
        least = f"{math.ceil(self.least / 1e5) / 10}MB"
        return (
            f"this model cannot be made to fit in {format_bytes(self.size)}; the least is {least}"
        )


def packed_bytes(matrix: Matrix, format: Format) -> int:
    return math.prod(matrix.shape[:-1]) * format.row_bytes(matrix.width)


def candidates(matrix: Matrix) -> list[Format]:
    return [format for format in NOISE if matrix.width % format.block_size == 0]


def _prior(matrix: Matrix, roles: set[Role]) -> Damages:
    """The recipes spend a bit more on a weight that matters four times as much."""
    extra = fmean(
        r.format_for(roles).bits_per_weight - r.base.bits_per_weight for r in RECIPES.values()
    )
    weight = math.prod(matrix.shape) * 4**extra
    return {format: weight * NOISE[format] for format in candidates(matrix)}


def damages_of(roles: Mapping[Matrix, set[Role]], size: Size) -> dict[Matrix, Damages]:
    """A matrix that was not measured gets its prior, on the scale of those that were."""
    priors = {matrix: _prior(matrix, each) for matrix, each in roles.items()}
    measured = {m: size.measured[m.uses[0].key] for m in roles if m.uses[0].key in size.measured}
    ratios = [sum(each.values()) / sum(priors[m].values()) for m, each in measured.items()]
    scale = median(ratios or [1])
    return {
        matrix: measured.get(matrix) or {format: scale * each for format, each in prior.items()}
        for matrix, prior in priors.items()
    }


class _Option(NamedTuple):
    size: int
    damage: float
    format: Format


def _worthwhile(matrix: Matrix, damages: Damages, size: Size) -> list[_Option]:
    """By rising size, each with less damage than the one before."""
    options = [_Option(size.bytes_of(matrix, f), damage, f) for f, damage in damages.items()]
    kept: list[_Option] = []
    for option in sorted(options, key=lambda option: option[:2]):
        if not kept or option.damage < kept[-1].damage:
            kept.append(option)
    return kept


def _spend(ladders: Sequence[Sequence[_Option]], room: int) -> list[_Option]:
    """From the smallest of each, takes the step that saves most for its bytes, while any fits."""
    chosen = [ladder[0] for ladder in ladders]
    room -= sum(option.size for option in chosen)
    steps: list[tuple[float, int, _Option]] = []

    def offer(index: int) -> None:
        now = chosen[index]
        above = [option for option in ladders[index] if 0 < option.size - now.size <= room]
        if slopes := [((o.damage - now.damage) / (o.size - now.size), index, o) for o in above]:
            heapq.heappush(steps, min(slopes))

    for index in range(len(ladders)):
        offer(index)
    while steps:
        _, index, option = heapq.heappop(steps)
        if (cost := option.size - chosen[index].size) <= room:
            chosen[index], room = option, room - cost
        offer(index)
    return chosen


def choose_formats(
    damages: Mapping[Matrix, Damages], size: Size, fixed: int
) -> dict[Matrix, Format]:
    """`fixed` of the `size` bytes go to the model's other parameters."""
    ladders = [_worthwhile(matrix, each, size) for matrix, each in damages.items()]
    least = fixed + sum(ladder[0].size for ladder in ladders)
    if least > size.most:
        raise SizeError(size.most, least)
    if not ladders:
        return {}
    # A head can be a fifth of a model, which is too large a step to leave to the order of slopes.
    largest = max(range(len(ladders)), key=lambda index: ladders[index][0].size)
    tries = [
        _spend([*ladders[:largest], [option], *ladders[largest + 1 :]], size.most - fixed)
        for option in ladders[largest]
        if least + option.size - ladders[largest][0].size <= size.most
    ]
    best = min(tries, key=lambda options: sum(option.damage for option in options))
    return {matrix: option.format for matrix, option in zip(damages, best, strict=True)}
