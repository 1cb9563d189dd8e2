"""The launches for one packed matrix: a mat-vec for a few tokens, and tiles for more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from .._formats import Format
from .._plan.bodies import (
    emulates,
    fragment_tile,
    in_turn,
    is_prepared,
    mat_vec_kernel,
    mat_vec_product,
    prepare_slices,
    share_k,
    tiled_kernel,
    warpgroup_tile,
)
from .._plan.launch import METAL_TYPES, Allocation, Kernel, Launch, Plan, divide_up, float_param
from .._plan.problem import Matrix, Product, ProductProblem
from .._plan.profiles import PLAINEST_MAT_VEC, Geometry, MatVec, Profile, Tiled
from .._plan.registers import within_registers

_MERGE_THREADS = 256
# A shorter share of K would not repay the merge's launch.
_LEAST_SPLIT_VALUES = 512
# A smaller matrix at a few tokens is done before warpgroups would have started and merged.
_LEAST_WARPGROUP_WEIGHTS = 1 << 24


class Residual(NamedTuple):
    """Rows that the product, times `scale`, is added to, or meets in another way to finish."""

    stride: int
    scale: float
    finish: str = "AddResidual"


class Sink(NamedTuple):
    """Where a product's sums go, and how linear_params.h finishes them. Tensors are operands."""

    y: int
    y_stride: int
    finish: str = "KeepSum"
    # Every buffer must be bound, so x stands in where there is no other.
    other: int = 0
    other_stride: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class LinearProblem(ProductProblem):
    """The operands are x, the weight, a residual and the bias."""

    format: Format
    dtype: torch.dtype
    out_shape: tuple[int, ...]
    tokens: int
    rows: int
    width: int
    x_stride: int
    weight_stride: int
    has_bias: bool
    wide: bool
    residual: Residual | None = None

    @classmethod
    def typical(cls, matrix: Matrix, dtype: torch.dtype, tokens: int) -> Self:
        format, rows, width = matrix
        sizes = (tokens, rows, width, width, format.row_bytes(width))
        return cls(format, dtype, (tokens, rows), *sizes, has_bias=False, wide=True)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.format, self.rows, self.width)

    @property
    def matrix_params(self) -> tuple[int, int, int]:
        return self.rows, self.weight_stride, int(self.has_bias)

    def product(self) -> tuple[Product, int]:
        return Product("linear", self.dtype, (self.matrix,)), self.tokens

    def is_wide(self) -> bool:
        return self.wide

    def of_one(self, sequences: int) -> Self:
        tokens = divide_up(self.tokens, sequences)
        return replace(self, tokens=tokens, out_shape=(tokens, self.rows))

    def _shared(self, lone: Geometry, profile: Profile) -> Geometry:
        return in_turn(lone, self.tokens, [self.format], profile)

    def _fitted(self, geometry: MatVec, profile: Profile) -> MatVec:
        return within_registers(geometry, [self.format], self.dtype, profile)

    def _even_out(self, geometry: MatVec, profile: Profile, cores: int) -> MatVec:
        """With one row fewer to a simdgroup, the busiest core may have less to do."""

        def with_rows(rows: int) -> MatVec:
            simdgroups = divide_up(self.rows, rows)
            return share_k(replace(geometry, rows=rows), simdgroups, self.width, profile)

        def cost(choice: MatVec) -> tuple[int, int]:
            turns = divide_up(divide_up(self.rows, choice.group_rows), cores)
            return turns * choice.group_rows, choice.sharers

        return min(with_rows(geometry.rows), with_rows(geometry.rows - 1), key=cost)

    def mat_vec(self, profile: Profile, is_crowded: bool = False) -> MatVec:
        token_tiles = divide_up(self.tokens, profile.few_tokens[-1].tokens)
        tile_tokens = divide_up(self.tokens, token_tiles)
        if tile_tokens > 1:
            geometry = self._fitted(profile.few_tokens[tile_tokens - 2], profile)
        elif self.format.block_size == 1:
            return profile.unquantised
        elif self.rows <= profile.few_rows:
            geometry = profile.slim
        elif is_crowded and profile.crowded:
            geometry = profile.crowded
            # No more of these than `busy_simdgroups` run at once, so K is shared only within that.
            profile = replace(profile, busy_simdgroups=profile.busy_simdgroups // 2 + 1)
        elif profile.cores:
            return self._even_out(profile.one_token, profile, profile.cores)
        else:
            geometry = profile.one_token

        simdgroups = divide_up(self.rows, geometry.rows) * token_tiles
        return share_k(geometry, simdgroups, self.width, profile)

    def tile(self, formats: Sequence[Format], profile: Profile) -> Tiled:
        """One that matrices in any of these formats can take. K is not yet split."""
        work = (formats, self.dtype, [self.width], self.tokens)
        low = fragment_tile(profile, *work, self.rows)
        is_small = self.rows * self.width < _LEAST_WARPGROUP_WEIGHTS
        if low and (is_small or self.tokens <= profile.fragment_tokens[0]):
            return low
        staged = next((t for t in profile.tiles if self.tokens <= t.tokens), profile.tiles[-1])
        return warpgroup_tile(profile.warpgroup_tiles, *work) or low or staged

    def splits(self, tile: Tiled) -> int:
        groups = divide_up(self.tokens, tile.tokens) * divide_up(self.rows, tile.rows)
        return max(1, min(tile.busy_groups // max(1, groups), self.width // _LEAST_SPLIT_VALUES))

    def prefers(self, tile: Tiled, profile: Profile) -> bool:
        """To a mat-vec, which widens each token again for every few rows."""
        most = profile.mat_vec_tokens - emulates(profile, self.dtype)
        return self.tokens > (1 if tile.units == "fragments" else most)

    def geometries(self, profile: Profile) -> list[Geometry]:
        tile = self.tile([self.format], profile)
        if self.prefers(tile, profile):
            return with_fallbacks(replace(tile, splits=self.splits(tile)), profile)
        return with_fallbacks(self.mat_vec(profile), profile)

    def params(self, sink: Sink, splits: int = 1) -> tuple[int, ...]:
        return (
            *(self.tokens, self.width, self.x_stride, *self.matrix_params, splits),
            *(sink.y_stride, sink.other_stride, float_param(sink.scale)),
        )

    def _mat_vec_launch(
        self, profile: Profile, geometry: MatVec, inputs: tuple[int, int, int], sink: Sink
    ) -> Launch:
        geometry = self._fitted(geometry, profile)
        format, product = self.format, mat_vec_product(self.format, self.dtype, geometry, profile)
        arguments = (product, sink.finish, METAL_TYPES[self.dtype], self.wide)
        kernel = mat_vec_kernel("qmv", arguments, geometry, [format])
        row_tiles = divide_up(self.rows, geometry.group_rows)
        groups = divide_up(self.tokens, geometry.tokens) * row_tiles
        return Launch(kernel, groups, (*inputs, sink.other, sink.y), self.params(sink))

    def preparing(
        self, norm: str, geometry: MatVec, profile: Profile, operands: tuple[int, int, int, int]
    ) -> tuple[Allocation, Launch]:
        x = Allocation((self.tokens, self.width), self.dtype)
        return prepare_slices(self.format, x, self.x_stride, norm, geometry, profile, operands)

    def tiled_launches(
        self, profile: Profile, tile: Tiled, inputs: tuple[int, int, int], sink: Sink, shares: int
    ) -> tuple[Launch, ...]:
        """`inputs` are x, the weight and the bias. `shares` is scratch, for a split K."""
        dtype, is_split = self.dtype, tile.splits > 1
        first = Sink(shares, self.rows) if is_split else sink
        epilogue = f"{METAL_TYPES[torch.float32 if is_split else dtype]}, {first.finish}"
        product = Launch(
            tiled_kernel("qmm", self.format, dtype, self.wide, epilogue, tile, profile),
            divide_up(self.tokens, tile.tokens) * divide_up(self.rows, tile.rows) * tile.splits,
            (*inputs, first.other, first.y),
            self.params(first, tile.splits),
        )
        return (product, self.merge(tile.splits, shares, sink)) if is_split else (product,)

    def merge(self, splits: int, shares: int, sink: Sink) -> Launch:
        return Launch(
            Kernel("merge_splits", (METAL_TYPES[self.dtype], sink.finish), _MERGE_THREADS),
            divide_up(self.tokens * self.rows, _MERGE_THREADS),
            (shares, sink.other, sink.y),
            self.params(sink, splits),
        )

    def share_floats(self, tile: Tiled) -> int:
        return tile.splits * self.tokens * self.rows if tile.splits > 1 else 0

    def plan(self, profile: Profile, geometry: Geometry | None) -> Plan:
        out = Allocation(self.out_shape, self.dtype)
        if self.tokens == 0 or self.rows == 0:
            return Plan((out,), ())
        geometry = geometry or self.geometries(profile)[0]
        bias = 3 if self.residual else 2
        inputs, y = ((0, 1, bias), bias + 1) if self.has_bias else ((0, 1, 0), bias)
        sink = Sink(y, self.rows)
        if self.residual:
            stride, scale, finish = self.residual
            sink = Sink(y, self.rows, finish, 2, stride, scale)
        if isinstance(geometry, MatVec) and is_prepared(geometry):
            records, first = self.preparing("NoNorm", geometry, profile, (0, 1, 0, y + 1))
            after = replace(self, x_stride=records.shape[1])
            product = after._mat_vec_launch(profile, geometry, (y + 1, *inputs[1:]), sink)
            return Plan((out, records), (first, product))
        if isinstance(geometry, MatVec):
            return Plan((out,), (self._mat_vec_launch(profile, geometry, inputs, sink),))
        floats = self.share_floats(geometry)
        scratch = [Allocation((floats,), torch.float32)] if floats else []
        return Plan((out, *scratch), self.tiled_launches(profile, geometry, inputs, sink, y + 1))


def with_fallbacks(best: Geometry, profile: Profile) -> list[Geometry]:
    """The best one, then others that each do without something that it relies on."""
    if isinstance(best, Tiled):
        return [best, replace(best, splits=1), profile.few_tokens[-1], PLAINEST_MAT_VEC]
    return [best, PLAINEST_MAT_VEC, profile.tiles[0]]


def main_geometries(format: Format, profile: Profile) -> dict[str, Geometry]:
    return {
        "mat-vec": profile.unquantised if format.block_size == 1 else profile.one_token,
        "few-token": replace(profile.few_tokens[1], sharers=2),
        "tiled": profile.tiles[-1],
        "split-K": replace(profile.tiles[0], splits=3),
    }
