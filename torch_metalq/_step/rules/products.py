"""Products: those with float weights become ours, and neighbours come to share a launch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ..._ops.activated import activated_linear
from ..._ops.checks import FLOAT_DTYPES
from ..._ops.dense import linear, residual_linear
from ..._ops.elementwise import elementwise
from ..._ops.float_linear import float_linear
from ..._ops.gates import ACTIVATIONS
from ..._ops.joint import FourLinear, QkvLinear, four_linear, gated_linear, qkv_linear
from ..._ops.moe import moe, residual_moe
from ..formulas import Expression
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, plain_formulas

# With more, the vendor's matmul reads a float weight fewer times than our mat-vec.
_MOST_FLOAT_TOKENS = 16
_USUAL_SIBLINGS = len(QkvLinear.matrices)


def _float_operands(node: Node) -> tuple[Ref, Ref, Ref | None] | None:
    """x, the weight as `[rows, K]`, and the bias."""
    a = node.args
    if node.op is aten.linear.default:
        return a["input"], a["weight"], a["bias"]
    if node.op is aten.mm.default:
        return a["self"], a["mat2"].permute([1, 0]), None
    return (
        (a["mat1"], a["mat2"].permute([1, 0]), a["self"]) if a["alpha"] == a["beta"] == 1 else None
    )


def _unscaled(up: Upstream, x: Ref) -> dict[str, Any]:
    """The arguments that would absorb a number by which x was multiplied."""
    before, number = up.operands(x, "mul", alone=True) or (None, None)
    is_plain = isinstance(before, Ref) and before.is_dense and before.dtype == x.dtype
    return {"x": before, "scale": float(number)} if is_plain and isinstance(number, float) else {}


def find_float_products(graph: Graph) -> None:
    for node in graph.forwards(aten.linear.default, aten.mm.default, aten.addmm.default):
        operands, out, up = _float_operands(node), node.result, Upstream(graph, node)
        if operands is None or out.dtype not in FLOAT_DTYPES or not out.is_dense:
            continue
        x, weight, bias = (ref and (up.origin(ref) or ref) for ref in operands)
        if bias and weight and bias.dtype != weight.dtype:
            _, weight, bias = operands
        assert x is not None
        assert weight is not None
        if (
            len(weight.shape) == 2
            and all(ref.is_dense and ref.numel for ref in (x, weight, bias) if ref)
            and (bias is None or bias.shape == weight.shape[:1])
            and x.numel <= _MOST_FLOAT_TOKENS * x.shape[-1]
        ):
            args = {"x": x, "weight": weight, "dtype": out.dtype, "bias": bias}
            graph.replace(node, Node.call(float_linear, out, **args | _unscaled(up, x)))


def _projection(name: str, product: Node, first: int, rows: int) -> dict[str, Any]:
    """Some rows of a product's matrix, as a joint operator's arguments."""
    packed, bias = product.args["packed"], product.args["bias"]
    return {
        name: packed.narrow(0, first, rows),
        f"{name}_format": product.args["format"],
        f"{name}_bias": bias.narrow(0, first, rows) if bias and rows else None,
    }


def joint_arguments(products: Sequence[Node]) -> dict[str, Any]:
    """Those of `qkv_linear`, for one to three products of the same input, or of `four_linear`."""
    args = {"x": products[0].args["x"]}
    for index, name in enumerate(FourLinear.matrices[: max(len(products), _USUAL_SIBLINGS)]):
        product = products[min(index, len(products) - 1)]
        args |= _projection(name, product, 0, product.result.shape[-1] * (index < len(products)))
    return args


def _columns(up: Upstream, ref: Expression) -> Node | None:
    """The product of whose result `ref` is a run of columns."""
    node = up.node(ref, linear)
    is_run = node and ref == node.result.narrow(-1, ref.offset, ref.shape[-1])
    return node if is_run else None


def _as_gated(graph: Graph, node: Node, expression: Expression) -> Node | None:
    up, out = Upstream(graph, node), node.result
    for activated, second in up.either_way(expression, "mul"):
        for activation in ACTIVATIONS:
            for first in up.operands(activated, activation, alone=True):
                gate, other = _columns(up, first), _columns(up, second)
                if not gate or not other or gate.args["x"] != other.args["x"]:
                    continue
                readers = {*graph.readers(first), *graph.readers(second)}
                if len(readers) == 2 and first.dtype == out.dtype:
                    args = _projection("gate", gate, first.offset, out.shape[-1])
                    args |= _projection("up", other, second.offset, out.shape[-1])
                    x = gate.args["x"]
                    return Node.call(gated_linear, out, x=x, activation=activation, **args)
    return None


def join_gates(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise)):
        if gated := _as_gated(graph, node, expression):
            graph.replace(node, gated)


def _is_rows(ref: Ref) -> bool:
    """Whether one stride leads from each dense row to the next."""
    return ref.strides[-1] == 1 and (ref.is_dense or sum(size > 1 for size in ref.shape) <= 2)


def _as_activated(graph: Graph, node: Node, expression: Expression) -> Node | None:
    up, out = Upstream(graph, node), node.result
    for activated, factor in up.either_way(expression, "mul"):
        if not isinstance(factor, Ref) or factor.dtype != out.dtype or not _is_rows(factor):
            continue
        for activation in ACTIVATIONS:
            for y in up.operands(activated, activation, alone=True):
                product = up.node(y, linear, alone=True)
                if product and y == product.result and y.dtype == out.dtype:
                    args = product.args | {"factor": factor, "activation": activation}
                    return Node.call(activated_linear, out, **args)
    return None


def activate_products(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise)):
        if activated := _as_activated(graph, node, expression):
            graph.replace(node, activated)


def _as_residual(graph: Graph, node: Node, expression: Expression) -> Node | None:
    up, out = Upstream(graph, node), node.result
    for residual, y in (expression[1:], expression[:0:-1]):
        scale, factors = 1.0, up.operands(y, "mul", alone=True)
        if factors and isinstance(factors[1], float | int):
            y, scale = factors[0], float(factors[1])
        product = up.node(y, linear, moe, alone=True)
        if product is None or not isinstance(residual, Ref) or residual.buffer == y.buffer:
            continue
        # Streamed experts must give the same bits, and a compiler may fuse these two operations.
        if product.op is moe and scale != 1 and out.dtype == torch.float32:
            continue
        # With a gated shared expert, one formula can take this sum and those around it.
        is_between = all(reader.op is elementwise for reader in graph.readers(out))
        if product.op is moe and is_between and up.node(residual, elementwise, alone=True):
            continue
        shape = product.result.shape
        is_alike = all(ref.dtype == out.dtype and ref.is_dense for ref in (y, residual))
        if is_alike and y.numel == product.result.numel:
            op = residual_linear if product.op is linear else residual_moe
            args = product.args | {"residual": residual.viewed(shape), "scale": scale}
            return Node.call(op, out.viewed(shape), **args)
    return None


def add_residuals(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise)):
        if expression[0] == "add" and (summed := _as_residual(graph, node, expression)):
            graph.replace(node, summed)


def _join(graph: Graph, products: list[Node]) -> None:
    first, results = products[0], [product.result for product in products]
    widths = [result.shape[-1] for result in results]
    joined = graph.temporary(results[0].dtype, (*results[0].shape[:-1], sum(widths)))
    parts = [joined.narrow(-1, sum(widths[:i]), width) for i, width in enumerate(widths)]
    if all(map(graph.can_redirect, results, parts)):
        op = four_linear if len(products) > _USUAL_SIBLINGS else qkv_linear
        graph.insert(Node.call(op, joined, **joint_arguments(products)), first)
        for result, part in zip(results, parts, strict=True):
            graph.redirect(result, part)


def join_siblings(graph: Graph) -> None:
    by_input: defaultdict[Ref, list[Node]] = defaultdict(list)
    for node in graph.forwards(linear):
        # The later ones move up to the first, so all that they read must be ready there.
        x, *weights = node.reads
        if len(graph.writers(x)) <= 1 and not any(map(graph.writers, weights)):
            by_input[x].append(node)
    for siblings in by_input.values():
        formats = [node.args["format"] for node in siblings]
        takes_all = len(formats) == len(FourLinear.matrices) and formats[-1] == formats[-2]
        most = len(siblings) if takes_all else _USUAL_SIBLINGS
        for start in range(0, len(siblings) - 1, most):
            group = siblings[start : start + most]
            if graph.is_unchanged([group[0].args["x"]], group[0], group[-1]):
                _join(graph, group)
