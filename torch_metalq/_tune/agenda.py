"""What to time first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._plan import TOKEN_RANGES, Product, Profile, TokenRange, TunedTable, vendor_serves
from .survey import Demand

# A guess at how much each range matters, by its most tokens: decoding, then prompts, then batches.
_RANGE_WEIGHTS = {1: 100, 512: 8, 128: 6, 32: 6, 256: 5, 64: 5, 1024: 4, 16: 4, 4: 3, 8: 3}
_OTHER_RANGES_WEIGHT = 2
_ROLE_WEIGHTS = {"layer": 1.0, "head": 1.0, "unfused": 0.2}
# Generation gives the head one token a sequence.
_MOST_HEAD_TOKENS = 32


class Case(NamedTuple):
    product: Product
    tokens: TokenRange


def ranges_of(demand: Demand, profile: Profile) -> Iterator[TokenRange]:
    """Those in which it runs on the shaders."""
    product = demand.product
    formats, width = [matrix.format for matrix in product.matrices], product.matrices[0].width
    for tokens in TOKEN_RANGES:
        if demand.role == "head" and tokens.most > _MOST_HEAD_TOKENS:
            break
        if product.experts or not vendor_serves(
            profile, formats, product.dtype, width, tokens.least
        ):
            yield tokens


def _bytes_a_token(demand: Demand) -> int:
    product = demand.product
    return demand.calls * max(1, product.top_k) * sum(matrix.nbytes for matrix in product.matrices)


def agenda(models: Iterable[Sequence[Demand]], profile: Profile, timed: TunedTable) -> list[Case]:
    """Those that are not yet `timed`, by their share of a model's time."""
    weights: dict[Case, float] = defaultdict(float)
    for demands in models:
        total = sum(_bytes_a_token(demand) for demand in demands if demand.role != "unfused")
        for demand in demands:
            share = _ROLE_WEIGHTS[demand.role] * _bytes_a_token(demand) / total
            for tokens in ranges_of(demand, profile):
                weight = _RANGE_WEIGHTS.get(tokens.most, _OTHER_RANGES_WEIGHT)
                weights[Case(demand.product, tokens)] += share * weight
    return sorted((case for case in weights if case not in timed), key=lambda c: -weights[c])
