"""Plans for a *wave*: the entries whose experts are in the slots of one buffer of an arena.

A wave has the geometry of the resident problem, so each entry gets the same bits.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from .experts import (
    Choices,
    ExpertMatrix,
    choose_expert_geometry,
    chunks_of,
    combine_launch,
    expert_geometries,
)
from .geometry import Geometry
from .launch import Allocation, Plan
from .profiles import Profile

_OUT, _X, _IDS, _SLOTS, _FIRST_WEIGHT = range(5)


@dataclass(frozen=True)
class WaveProblem:
    """The operands are the results, x, the ids, the slot table, each matrix, and the bias."""

    choices: Choices
    dtype: torch.dtype
    x_stride: int
    # How many entries share a row of x: 1, or `top_k`.
    x_entries: int
    # One, or gate_up and down.
    matrices: tuple[ExpertMatrix, ...]
    has_bias: bool
    # The resident problem's tokens, of which these may be a chunk.
    all_tokens: int


@dataclass(frozen=True)
class CombineProblem:
    """The operands are the entries' results, the ids and their weights."""

    choices: Choices
    dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int


def _whole(problem: WaveProblem) -> WaveProblem:
    return replace(problem, choices=replace(problem.choices, tokens=problem.all_tokens))


def wave_geometries(problem: WaveProblem, profile: Profile) -> list[Geometry]:
    return expert_geometries(_whole(problem), profile)


@lru_cache(maxsize=4096)
def plan_wave(problem: WaveProblem, profile: Profile, geometry: Geometry | None) -> Plan:
    """The problem must have at least one entry, and one output an entry. The result is empty."""
    geometry = geometry or choose_expert_geometry(_whole(problem), profile)
    first, last = problem.matrices[0], problem.matrices[-1]
    is_gated = len(problem.matrices) > 1
    after_weights = _FIRST_WEIGHT + len(problem.matrices)
    bias = after_weights if problem.has_bias else _X
    hidden = after_weights + problem.has_bias + 1
    chunks = list(chunks_of(problem, geometry, hidden + is_gated, _IDS))
    launches = []
    for chunk in chunks:
        params = chunk.params(first, problem.x_entries, problem.x_stride)._replace(
            x_start=chunk.first_entry // problem.x_entries * problem.x_stride
        )
        launches += chunk.route()
        x = _X
        if is_gated:
            launches.append(chunk.product(first, params, _X, _FIRST_WEIGHT, hidden, _X, _SLOTS))
            x, params = hidden, chunk.params(last, 1, last.width)
        params = params._replace(
            y_start=chunk.first_entry * last.outputs, has_bias=int(problem.has_bias)
        )
        launches.append(chunk.product(last, params, x, after_weights - 1, _OUT, bias, _SLOTS))
    shapes = [(0,), (chunks[0].entries, first.outputs)] if is_gated else [(0,)]
    floats = (Allocation(shape, problem.dtype) for shape in shapes)
    return Plan((*floats, *chunks[0].route_allocations()), tuple(launches))


@lru_cache(maxsize=4096)
def plan_combine(problem: CombineProblem) -> Plan:
    choices, dtypes = problem.choices, (problem.dtype, problem.weight_dtype)
    launch = combine_launch(choices, dtypes, problem.width, range(choices.tokens), (0, 1, 2, 3))
    return Plan((Allocation((choices.tokens, problem.width), problem.dtype),), (launch,))
