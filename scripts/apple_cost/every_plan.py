"""Every kernel for a product that some Mac may be given, to see that none spills."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product as every

import torch

from torch_metalq import Format
from torch_metalq._device.apple_gpus import apple_profile
from torch_metalq._device.candidates import TOKEN_RANGES, candidates_for
from torch_metalq._formats.recipes import RECIPES, Role
from torch_metalq._ops.dense import TransposedLinear
from torch_metalq._ops.grouped import TransposedGrouped
from torch_metalq._ops.operator import TUNED, problem_of
from torch_metalq._plan.launch import Kernel
from torch_metalq._plan.problem import Product, ProductProblem
from torch_metalq._plan.profiles import APPLE

_TOKENS = (*range(1, 9), 16, 32, 64, 512)
# Between them, both ways to read codes and both ways to multiply bfloat16.
_PROFILES = (APPLE, apple_profile(not APPLE.subnormal_halves, not APPLE.native_bfloat))


def _products(format: Format, dtype: torch.dtype) -> Iterator[Product]:
    """Each operator's, and the mixed Q, K and V of the recipes that are built on this format."""
    yield from (operator.typical_product(format, dtype) for operator in TUNED.values())
    usual = TUNED["qkv"].typical_product(format, dtype)
    for recipe in (recipe for recipe in RECIPES.values() if recipe.base == format):
        formats = (recipe.format_for(roles) for roles in ([], [Role.KEY], [Role.VALUE]))
        mixed = (m._replace(format=f) for m, f in zip(usual.matrices, formats, strict=True))
        yield replace(usual, matrices=tuple(mixed))


def planned_kernels(format: Format, dtype: torch.dtype) -> Iterator[Kernel]:
    """The planner's choices, and their fallbacks."""
    makers: list[Callable[[int], ProductProblem]] = [
        partial(problem_of, product) for product in _products(format, dtype)
    ]
    for operator in (TransposedLinear, TransposedGrouped):
        makers.append(partial(operator.typical, operator.typical_product(format, dtype)))
    for make, profile, tokens in every(makers, _PROFILES, _TOKENS):
        problem = make(tokens)
        for geometry in problem.geometries(profile):
            yield from problem.plan(profile, geometry).kernels


def tunable_kernels(format: Format, dtype: torch.dtype) -> Iterator[Kernel]:
    for operator, tokens in every(TUNED.values(), TOKEN_RANGES):
        product = operator.typical_product(format, dtype)
        for geometry in candidates_for(product, tokens, APPLE):
            yield from operator.typical(product, tokens.most).plan(APPLE, geometry).kernels


SWEEPS = {"planned": planned_kernels, "tunable": tunable_kernels}
