"""The ways to cut a product among threadgroups. Each is right at any shape; only speed differs."""

from dataclasses import dataclass

from .launch import LANES


@dataclass(frozen=True)
class MatVec:
    """See qmv.metal."""

    tokens: int
    rows: int
    simdgroups: int
    sharers: int = 1
    # Runs that a lane decodes at once, where the format's own dot is not used.
    runs: int = 2

    @property
    def threads(self) -> int:
        return self.simdgroups * LANES

    @property
    def group_rows(self) -> int:
        return self.simdgroups // self.sharers * self.rows


@dataclass(frozen=True)
class Tiled:
    """See qmm.metal."""

    tokens: int
    rows: int
    depth: int
    simd_tokens: int
    simd_rows: int
    splits: int = 1
    # The planner splits K until there are about this many threadgroups.
    busy_groups: int = 0
    # A key of bodies.UNITS.
    units: str = "simdgroup"
    # Simdgroups that split K for the same outputs. Only fragments can.
    sharers: int = 1

    @property
    def threads(self) -> int:
        return (
            (self.tokens // self.simd_tokens) * (self.rows // self.simd_rows) * self.sharers * LANES
        )


@dataclass(frozen=True)
class TiledInTurn(Tiled):
    """One tile for several matrices, each of which splits K in its own way."""

    each_splits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Attention:
    """See kv_attend.metal."""

    # The most query heads that share a read.
    heads: int
    simdgroups: int
    chunk: int
    # The sequence is split until there are about this many threadgroups.
    busy_groups: int


Geometry = MatVec | Tiled

# One simdgroup, few registers, no barrier, and no format's own `dot`.
PLAINEST_MAT_VEC = MatVec(tokens=2, rows=2, simdgroups=1, runs=1)
