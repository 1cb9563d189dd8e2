"""Geometries that were timed on this machine, and which problems they serve."""

from collections.abc import Mapping
from dataclasses import dataclass

from .candidates import TOKEN_RANGES, TokenRange
from .geometry import Geometry
from .planner import own_geometry
from .products import Product, problem_of, product_of
from .profiles import Profile


@dataclass(frozen=True)
class Tuned:
    # None where nothing beat the planner's own choice.
    geometry: Geometry | None
    # The key of APPLE_TENSOR that was in use when it was timed.
    metal4: str | None
    # A call, at the range's most tokens.
    seconds_before: float
    seconds_after: float


TunedTable = Mapping[tuple[Product, TokenRange], Tuned]


def _carries_on(product: Product, tokens: int, geometry: Geometry | None, profile: Profile) -> bool:
    """Whether the last range's winner serves a longer prompt, whose scratch a split would grow."""
    if max(getattr(geometry, "each_splits", None) or [getattr(geometry, "splits", 1)]) > 1:
        return False
    timed, longer = (problem_of(product, count) for count in (TOKEN_RANGES[-1].most, tokens))
    kinds = [own_geometry(problem, profile) for problem in (timed, longer)]
    return len({(type(kind), getattr(kind, "units", None)) for kind in kinds}) == 1


def find_tuned(table: TunedTable, problem: object, profile: Profile) -> Tuned | None:
    if not table or (found := product_of(problem)) is None:
        return None
    product, tokens = found
    span = next((span for span in TOKEN_RANGES if tokens <= span.most), TOKEN_RANGES[-1])
    tuned = table.get((product, span))
    if tuned is None or tuned.geometry is None or tokens < span.least:
        return None
    is_served = tokens <= span.most or _carries_on(product, tokens, tuned.geometry, profile)
    return tuned if is_served else None
