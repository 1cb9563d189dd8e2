"""Tensors as the shaders read them: in place where their layout allows, else from a copy."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .launch import GROUP_VALUES

WIDE_LOAD_BYTES = 16


class Rows(NamedTuple):
    """A tensor read as `count` dense rows, `stride` elements apart."""

    tensor: Tensor
    count: int  # type: ignore[assignment]
    stride: int

    def is_aligned(self, to_bytes: int) -> bool:
        size = self.tensor.element_size()
        # An MPS tensor has no address, but its buffer starts on a page.
        base = 0 if self.tensor.is_mps else self.tensor.untyped_storage().data_ptr()
        start = base + int(self.tensor.storage_offset()) * size
        return start % to_bytes == 0 and self.stride * size % to_bytes == 0


class StridedRows(NamedTuple):
    """Dense rows in three dimensions."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @classmethod
    def adjacent(cls, rows: int, width: int) -> Self:
        return cls((1, rows, 1), (0, width, 0), width)

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def params(self) -> tuple[int, ...]:
        """As in shaders/strided_rows.h."""
        return self.rows, self.width, *self.sizes[1:], *self.strides


def starts_aligned(tensor: Tensor) -> bool:
    """Whether wide loads can begin at its first element."""
    return Rows(tensor, 1, 0).is_aligned(WIDE_LOAD_BYTES)


def as_rows(tensor: Tensor, alignment: int) -> Rows:
    """Read the tensor in place where one stride spans its rows, else from a copy."""
    *outer, width = tensor.shape
    count = math.prod(outer)
    steps = [(size, step) for size, step in zip(outer, tensor.stride(), strict=False) if size > 1]
    if (width == 1 or tensor.stride(-1) == 1) and all(
        steps[i - 1][1] == size * step for i, (size, step) in enumerate(steps) if i
    ):
        rows = Rows(tensor, count, steps[-1][1] if steps else 0)
        if rows.is_aligned(alignment):
            return rows
    return Rows(tensor.clone(memory_format=torch.contiguous_format), count, width)


def weight_rows(packed: Tensor, format: Format) -> tuple[Rows, int, bool]:
    """The rows, their width in values, and whether kernels may use wide loads."""
    # As shaders/block.h expects.
    weight = as_rows(packed, math.gcd(format.block_bytes, WIDE_LOAD_BYTES))
    width = format.row_width(packed.shape[-1])
    wide = format.block_size > 1 or (
        width % GROUP_VALUES == 0 and weight.is_aligned(WIDE_LOAD_BYTES)
    )
    return weight, width, wide


def activation_rows(x: Tensor, wide: bool) -> Rows:
    return as_rows(x, WIDE_LOAD_BYTES if wide else x.element_size())


def gradient_rows(grad: Tensor, wide: bool) -> Rows:
    """Wide loads read whole groups, which a matrix's rows need not come to."""
    spare = -grad.shape[-1] % GROUP_VALUES if wide else 0
    return activation_rows(torch.constant_pad_nd(grad, (0, spare)) if spare else grad, wide)


def dense(tensor: Tensor, wide: bool) -> Tensor:
    """Contiguous and, for wide loads, starting at an aligned address."""
    if tensor.is_contiguous() and (not wide or starts_aligned(tensor)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def strided_rows(x: Tensor) -> tuple[Tensor, StridedRows]:
    """The leading dimensions as three. Those of a four-dimensional tensor are kept as they are."""
    if x.dim() > 4 or (x.shape[-1] > 1 and x.stride(-1) != 1):
        x = x.contiguous()
    if x.dim() > 4:
        sizes, steps = [math.prod(x.shape[:-1])], [x.shape[-1]]
    else:
        sizes = list(x.shape[:-1])
        steps = [step if size > 1 else 0 for size, step in zip(sizes, x.stride(), strict=False)]
    missing = 3 - len(sizes)
    return x, StridedRows((*[1] * missing, *sizes), (*[0] * missing, *steps), x.shape[-1])


def present(*tensors: Tensor | None) -> list[Tensor]:
    """The optional operands that were given."""
    return [tensor.contiguous() for tensor in tensors if tensor is not None]
