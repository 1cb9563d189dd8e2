"""A *product* is a problem without its tokens, strides, bias or norm: what tuning goes by."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .._formats import Format
from .experts import Choices, ExpertMatrix, GroupedProblem, MoeProblem
from .joint import JointProblem
from .linear import LinearProblem
from .rowwise import NormKind
from .waves import WaveProblem

# How many matrices each kind has.
KINDS = {"linear": 1, "qkv": 3, "gated": 2, "grouped": 1, "moe": 2}
# What stands in for those that a product leaves out.
TYPICAL_ACTIVATION = "silu"
TYPICAL_NORM = NormKind(1e-5, one_plus=False)

ProductProblem = LinearProblem | JointProblem | GroupedProblem | MoeProblem


class Matrix(NamedTuple):
    format: Format
    rows: int
    width: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.width)


@dataclass(frozen=True)
class Product:
    kind: str
    dtype: torch.dtype
    # Of routed experts, one expert's.
    matrices: tuple[Matrix, ...]
    experts: int = 0
    top_k: int = 0

    @property
    def nbytes(self) -> int:
        return max(1, self.experts) * sum(matrix.nbytes for matrix in self.matrices)


def product_of(problem: object) -> tuple[Product, int] | None:
    """With its tokens. A wave's are the resident problem's, so that both get one geometry."""
    if isinstance(problem, LinearProblem | JointProblem):
        kind, parts = "linear", (problem,) if isinstance(problem, LinearProblem) else problem.parts
        if isinstance(problem, JointProblem):
            kind = "gated" if problem.activation else "qkv"
        matrices = tuple(Matrix(part.format, part.rows, part.width) for part in parts)
        return (Product(kind, problem.dtype, matrices), parts[0].tokens) if parts[0].wide else None
    if isinstance(problem, GroupedProblem | MoeProblem | WaveProblem):
        if not all(matrix.wide for matrix in problem.matrices):
            return None
        matrices = tuple(Matrix(m.format, m.rows, m.width) for m in problem.matrices)
        kind, choices = "moe" if len(matrices) > 1 else "grouped", problem.choices
        tokens = problem.all_tokens if isinstance(problem, WaveProblem) else choices.tokens
        return Product(kind, problem.dtype, matrices, choices.experts, choices.top_k), tokens
    return None


def _dense(matrix: Matrix, dtype: torch.dtype, tokens: int) -> LinearProblem:
    format, rows, width = matrix
    return LinearProblem(
        format=format,
        dtype=dtype,
        out_shape=(tokens, rows),
        tokens=tokens,
        rows=rows,
        width=width,
        x_stride=width,
        weight_stride=format.row_bytes(width),
        has_bias=False,
        wide=True,
    )


def problem_of(product: Product, tokens: int) -> ProductProblem:
    """A typical one."""
    kind, dtype = product.kind, product.dtype
    if not product.experts:
        parts = tuple(_dense(matrix, dtype, tokens) for matrix in product.matrices)
        activation = TYPICAL_ACTIVATION if kind == "gated" else None
        return parts[0] if kind == "linear" else JointProblem(parts, activation, TYPICAL_NORM)
    choices = Choices(tokens, product.top_k, product.experts, torch.int64)
    first, *rest = (
        ExpertMatrix(format, rows, width, format.row_bytes(width), wide=True)
        for format, rows, width in product.matrices
    )
    if kind == "grouped":
        return GroupedProblem(choices, dtype, first.width, product.top_k, first, has_bias=False)
    gate_up = replace(first, outputs=first.outputs // 2, activation=TYPICAL_ACTIVATION)
    return MoeProblem(choices, dtype, first.width, dtype, gate_up, rest[0])
