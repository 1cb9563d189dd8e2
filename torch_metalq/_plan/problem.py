"""A *problem* is what a call's plan depends on: shapes, strides and formats, never contents."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from .._formats import Format
from .launch import Plan
from .profiles import Geometry, Profile


class Matrix(NamedTuple):
    format: Format
    rows: int
    width: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.width)


@dataclass(frozen=True)
class Product:
    """A problem without its tokens, strides, bias or norm: what tuning goes by."""

    # An operator's `tuned_as`.
    kind: str
    dtype: torch.dtype
    # Of routed experts, one expert's.
    matrices: tuple[Matrix, ...]
    experts: int = 0
    top_k: int = 0

    @property
    def nbytes(self) -> int:
        return max(1, self.experts) * sum(matrix.nbytes for matrix in self.matrices)


class Problem(ABC):
    """Each is a frozen dataclass, so that plans can be remembered by it."""

    @abstractmethod
    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        """With the given geometry, or with the one that suits the problem."""

    def of_one(self, sequences: int) -> "Problem":
        """If this is a step of so many sequences, a problem with the arithmetic of one alone."""
        return self

    def plan_like(self, lone: Plan, sequences: int, profile: Profile) -> Plan:
        """One for all the sequences, with the arithmetic of `lone`, the plan for `of_one`."""
        return lone


@dataclass(frozen=True)
class SplitProblem(Problem):
    """Attention, which splits each sequence's positions until the GPU is full."""

    # Whether each is to be split as it would be alone, after padding that must all come first.
    is_apart: bool = field(default=False, kw_only=True)

    def sharing(self, batch: int) -> int:
        """How many of its sequences count towards filling the GPU."""
        return 1 if self.is_apart else batch

    def of_one(self, sequences: int) -> Problem:
        return replace(self, is_apart=True)


class ProductProblem(Problem):
    """One that multiplies by packed matrices, and so has a geometry to choose."""

    @abstractmethod
    def geometries(self, profile: Profile) -> list[Geometry]:
        """The best one, then others that each do without something that it relies on."""

    @abstractmethod
    def product(self) -> tuple[Product, int]:
        """With its tokens."""

    @abstractmethod
    def is_wide(self) -> bool:
        """Whether its rows are whole groups that 16-byte loads can read. No other is tuned."""

    def _shared(self, lone: Geometry, profile: Profile) -> Geometry:
        """One with the same arithmetic that suits all its tokens."""
        return lone

    def plan_like(self, lone: Plan, sequences: int, profile: Profile) -> Plan:
        one = self.of_one(sequences)
        assert isinstance(one, ProductProblem)
        geometry = lone.geometry or one.geometries(profile)[0]
        return plan_for(self, profile, self._shared(geometry, profile))


@lru_cache(maxsize=1 << 14)
def _remembered_plan(problem: Problem, profile: Profile, geometry: Geometry | None) -> Plan:
    return replace(problem.plan(profile, geometry), geometry=geometry)


def plan_for(problem: Problem, profile: Profile, geometry: Geometry | None = None) -> Plan:
    return _remembered_plan(problem, profile, geometry)


def geometries_for(problem: Problem, profile: Profile) -> list[Geometry | None]:
    """The one that suits the problem, then those to try if a GPU gets its kernels wrong."""
    if isinstance(problem, ProductProblem) and plan_for(problem, profile).launches:
        return list(dict.fromkeys(problem.geometries(profile)))
    return [None]
