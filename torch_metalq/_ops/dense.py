"""`x @ weight.T + bias` for one packed matrix, alone or added to a residual."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import Format, decode, find_format, row_chunks
from .._plan.bodies import can_transpose, transposed_tiles
from .._plan.launch import GROUP_VALUES, Allocation
from .._plan.operands import (
    WIDE_LOAD_BYTES,
    activation_rows,
    as_rows,
    gradient_rows,
    present,
    weight_rows,
)
from .._plan.problem import Product
from .._plan.profiles import Geometry, Profile
from .checks import check_bias, check_device, check_float_dtype, check_like_x, check_matrix
from .examples import Data, groups_for, width_of
from .linear_problem import LinearProblem, Residual, main_geometries
from .operator import Case, Needs, Operator, Prepared, define, widened
from .rows import dequantize

# A Metal 4 tensor has rows that do not overlap, and 32-bit offsets.
_LARGEST_TOKEN_STRIDE = 1 << 24
# The most weights that a backward pass holds decoded at once. A GPU wants fewer, larger products.
_CHUNK_VALUES = 1 << 24
_GPU_CHUNK_VALUES = 1 << 26
# Past this, decoding a weight once costs less than decoding it again for each tile of tokens.
_MOST_TRANSPOSED_TOKENS = 256


class Projection(NamedTuple):
    packed: Tensor
    format: str
    bias: Tensor | None = None

    def check(self, x: Tensor) -> None:
        format, width = check_matrix(self.packed, self.format)
        check_float_dtype(x.dtype, "x")
        check_device(x, "x", self.packed)
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(
                f"x has shape {list(x.shape)}, but the weight's rows hold K = {width} values "
                f"({self.packed.shape[1]} bytes of {format.name})"
            )
        check_bias(self.bias, x, self.packed)


# From x and some projections, to their products side by side.
Multiply = Callable[[Tensor, Sequence[Projection]], Tensor]
Run = Callable[[Operator], Tensor]


def multiply(x: Tensor, parts: Sequence[Projection]) -> Tensor:
    """The reference, which holds few decoded rows at once."""
    counts = [len(part.packed) for part in parts]
    y, values = x.new_empty(*x.shape[:-1], sum(counts)), widened(x)
    with torch.autocast(x.device.type, enabled=False):
        for (packed, format, bias), out in zip(parts, y.split(counts, dim=-1), strict=True):
            for rows in row_chunks(len(packed), x.shape[-1], x.device):
                weight = decode(packed[rows], find_format(format)).to(values.dtype)
                own_bias = None if bias is None else bias[rows].to(values.dtype)
                out[..., rows] = F.linear(values, weight, own_bias)
    return y


def reads_blocks(grad: Tensor, format: str) -> bool:
    """Whether this device has a kernel for `grad @ weight`."""
    return not grad.is_cpu and can_transpose(find_format(format), grad.dtype, grad.is_cuda)


def after_decoding(grad: Tensor, packed: Tensor, format: str) -> Tensor:
    """`grad @ weight`, by torch's own product."""
    width = find_format(format).row_width(packed.shape[1])
    step = max(1, (_CHUNK_VALUES if grad.is_cpu else _GPU_CHUNK_VALUES) // width)
    if packed.shape[0] <= step:
        return grad @ dequantize(packed, format, grad.dtype)
    total = grad.new_zeros((*grad.shape[:-1], width), dtype=torch.float32)
    for rows, grads in zip(packed.split(step), grad.split(step, dim=-1), strict=True):
        total = total + grads @ dequantize(rows, format, grad.dtype)
    return total.to(grad.dtype)


def through_transposed(grad: Tensor, packed: Tensor, format: str) -> Tensor:
    """`grad @ weight`."""
    if math.prod(grad.shape[:-1]) <= _MOST_TRANSPOSED_TOKENS and reads_blocks(grad, format):
        return transposed_linear(grad, packed, format)  # type: ignore[no-any-return]
    return after_decoding(grad, packed, format)


def example_rows(geometry: Geometry) -> int:
    return max(61, geometry.rows + 3)


def example_projection(data: Data, format: Format, rows: int, width: int) -> Projection:
    return Projection(data.packed(format, rows, width), format.name, data.normal(rows))


@dataclass(eq=False)
class DenseOperator(Operator):
    """One that multiplies every token of x by the same packed matrices."""

    products = 1

    x: Tensor

    @property
    def parts(self) -> Sequence[Projection]:
        raise NotImplementedError

    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        """A step at a time, for the reference and for a vendor's matmul."""
        return multiply(x, self.parts)

    def reference(self) -> Tensor:
        y = self.unfused(widened(self.x), multiply, lambda call: call.reference())
        return y.to(self.x.dtype)

    def prepare_parts(self) -> tuple[tuple[LinearProblem, ...], list[Tensor], list[Tensor]]:
        """A problem for each part; x and the weights; and the biases that there are."""
        x, parts = self.x, self.parts
        formats = [find_format(part.format) for part in parts]
        weights, widths, wides = zip(
            *map(weight_rows, (part.packed for part in parts), formats), strict=True
        )
        wide = any(wides)
        if wide and not all(wides):
            weights = tuple(as_rows(weight.tensor, WIDE_LOAD_BYTES) for weight in weights)
        tokens = activation_rows(x, wide)
        if tokens.count > 1 and not widths[0] <= tokens.stride <= _LARGEST_TOKEN_STRIDE:
            tokens = activation_rows(x.contiguous(), wide)
        problems = tuple(
            LinearProblem(
                format=format,
                dtype=x.dtype,
                out_shape=(*x.shape[:-1], weight.count),
                tokens=tokens.count,
                rows=weight.count,
                width=widths[0],
                x_stride=tokens.stride,
                weight_stride=weight.stride,
                has_bias=part.bias is not None,
                wide=wide,
            )
            for part, format, weight in zip(parts, formats, weights, strict=True)
        )
        biases = present(*(part.bias for part in parts))
        return problems, [tokens.tensor, *(weight.tensor for weight in weights)], biases


@dataclass(eq=False)
class Linear(DenseOperator):
    name = tuned_as = "linear"
    matrices = saves = ("packed",)

    packed: Tensor
    format: str
    bias: Tensor | None = None

    @property
    def parts(self) -> Sequence[Projection]:
        return [Projection(self.packed, self.format, self.bias)]

    def check(self) -> Allocation:
        self.parts[0].check(self.x)
        return Allocation((*self.x.shape[:-1], self.packed.shape[0]), self.x.dtype)

    def reference(self) -> Tensor:
        """A prompt's logits are large, so they are not held in float32 first."""
        return multiply(self.x, self.parts)

    def prepare(self) -> Prepared:
        (problem,), operands, biases = self.prepare_parts()
        return problem, operands + biases

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        found = {}
        if "x" in needs:
            found["x"] = through_transposed(grad, self.packed, self.format)
        if "bias" in needs:
            found["bias"] = grad.sum_to_size(needs["bias"])
        return found

    @classmethod
    def example(cls, problem: LinearProblem, geometry: Geometry) -> Self:
        data, format = Data(problem.dtype), problem.format
        width = width_of(groups_for(geometry), format, problem.wide)
        x = data.normal(geometry.tokens + 1, width)
        return cls(x, *example_projection(data, format, example_rows(geometry), width))

    @classmethod
    def typical(cls, product: Product, tokens: int) -> LinearProblem:
        return LinearProblem.typical(product.matrices[0], product.dtype, tokens)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        for label, geometry in main_geometries(format, profile).items():
            problem = cls.typical(cls.typical_product(format, dtype), geometry.tokens)
            yield Case(label, problem, geometry)


@dataclass(eq=False)
class ResidualLinear(DenseOperator):
    """`residual + scale * linear(x)`."""

    name = "residual_linear"
    matrices = saves = ("packed",)

    packed: Tensor
    format: str
    residual: Tensor
    bias: Tensor | None = None
    scale: float = 1.0

    @property
    def linear(self) -> Linear:
        return Linear(self.x, self.packed, self.format, self.bias)

    @property
    def parts(self) -> Sequence[Projection]:
        return self.linear.parts

    def check(self) -> Allocation:
        result = self.linear.check()
        check_like_x(self.x, self.residual, "residual", result.shape)
        return result

    def unfused(self, x: Tensor, multiply: Multiply, run: Run) -> Tensor:
        y = multiply(x, self.parts)
        return torch.add(self.residual, y, alpha=self.scale, out=y)

    def prepare(self) -> Prepared:
        (problem,), operands, biases = self.prepare_parts()
        rows = activation_rows(self.residual, wide=False)
        problem = replace(problem, residual=Residual(rows.stride, self.scale))
        return problem, [*operands, rows.tensor, *biases]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        return {"residual": grad, **self.linear.gradient(grad * self.scale, needs)}

    @classmethod
    def example(cls, problem: LinearProblem, geometry: Geometry) -> Self:
        plain = Linear.example(problem, geometry)
        residual = Data(problem.dtype).normal(*plain.check().shape)
        return cls(plain.x, plain.packed, plain.format, residual, plain.bias, 0.75)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        plain = Linear.typical(cls.typical_product(format, dtype), 1)
        problem = replace(plain, residual=Residual(plain.rows, 1.0))
        yield Case("residual", problem, main_geometries(format, profile)["mat-vec"])


@dataclass(frozen=True)
class TransposedProblem(LinearProblem):
    """`rows` counts the results, and so the matrix's columns. `width` counts its rows."""

    def is_wide(self) -> bool:
        """It is never tuned."""
        return False

    def geometries(self, profile: Profile) -> list[Geometry]:
        best, smallest = transposed_tiles(profile, False, self.tokens)
        return [replace(best, splits=self.splits(best)), best, smallest]


@dataclass(eq=False)
class TransposedLinear(Operator):
    """`grad @ weight`, for the gradient of a product's input."""

    name, products = "_transposed_linear", 1
    matrices = saves = ("packed",)
    in_doctor = has_cpu_kernel = False

    grad: Tensor
    packed: Tensor
    format: str

    def check(self) -> Allocation:
        _, width = check_matrix(self.packed, self.format)
        check_float_dtype(self.grad.dtype, "grad")
        check_device(self.grad, "grad", self.packed)
        if self.grad.shape[-1:] != self.packed.shape[:1]:
            raise ValueError(
                f"grad must have shape [..., {len(self.packed)}], got {list(self.grad.shape)}"
            )
        return Allocation((*self.grad.shape[:-1], width), self.grad.dtype)

    def reference(self) -> Tensor:
        grad, width = widened(self.grad), find_format(self.format).row_width(self.packed.shape[1])
        total = grad.new_zeros(*grad.shape[:-1], width)
        with torch.autocast(grad.device.type, enabled=False):
            for rows in row_chunks(len(self.packed), width, grad.device):
                total += grad[..., rows] @ decode(self.packed[rows], find_format(self.format)).to(
                    grad
                )
        return total.to(self.grad.dtype)

    def prepare(self) -> Prepared:
        format, shape = find_format(self.format), self.check().shape
        if self.grad.numel() == 0:
            return self.grad.new_zeros(shape)
        weight, width, wide = weight_rows(self.packed, format)
        rows = gradient_rows(self.grad, wide)
        sizes = (rows.count, width, weight.count, rows.stride, weight.stride)
        problem = TransposedProblem(format, self.grad.dtype, shape, *sizes, False, wide)
        return problem, [rows.tensor, weight.tensor]

    def gradient(self, grad: Tensor, needs: Needs) -> dict[str, Tensor]:
        return {"grad": linear(grad, self.packed, self.format)}

    @classmethod
    def example(cls, problem: LinearProblem, geometry: Geometry) -> Self:
        data, format = Data(problem.dtype), problem.format
        rows, width = transposed_example_shape(geometry, format, problem.wide)
        return cls(
            data.normal(geometry.tokens + 1, rows), data.packed(format, rows, width), format.name
        )

    @classmethod
    def typical(cls, product: Product, tokens: int) -> TransposedProblem:
        format, rows, width = product.matrices[0]
        sizes = (tokens, width, rows, rows, format.row_bytes(width))
        return TransposedProblem(format, product.dtype, (tokens, width), *sizes, False, True)

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        if can_transpose(format, dtype, profile.primitives == "nvidia"):
            problem = cls.typical(cls.typical_product(format, dtype), _MOST_TRANSPOSED_TOKENS)
            yield Case("transposed", problem, problem.geometries(profile)[0])


def transposed_example_shape(geometry: Geometry, format: Format, wide: bool) -> tuple[int, int]:
    """The rows end within a step, and the columns within a second tile."""
    return 13 * GROUP_VALUES - 3, width_of(geometry.rows // GROUP_VALUES + 1, format, wide)


linear = define(Linear)
residual_linear = define(ResidualLinear)
transposed_linear = define(TransposedLinear)
