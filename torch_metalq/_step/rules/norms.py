"""RMS norms: each becomes one launch, and then goes inside the product that follows it."""

import math

import torch

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.dense import linear
from ..._ops.elementwise import elementwise
from ..._ops.float_linear import float_linear
from ..._ops.gated_norm import gated_norm
from ..._ops.joint import four_linear, gated_linear, qkv_linear
from ..._ops.norm import rms_norm
from ..formulas import Expression
from ..graph import Graph
from ..tape import Node, Ref
from .products import joint_arguments
from .upstream import Upstream, aten, is_last, memory_order, norm_kind, plain_formulas

# Every threadgroup of a product repeats the norm, so a tall matrix such as the head is left alone.
_MOST_ROWS_A_COLUMN = 4
_MOST_FLOAT_ROWS = 1024


def _is_mean_square(up: Upstream, mean: Expression, x: Ref) -> bool:
    """Whether `mean` is that of x's squares along its last dimension, spread over each row."""
    node = up.node(mean, aten.mean.dim)
    if node is None or not node.args["keepdim"] or not is_last(node.args["dim"], node.result):
        return False
    factors = {up.origin(factor) for factor in up.operands(node.args["self"], "mul")}
    if len(factors) != 1 or (squared := factors.pop()) is None:
        return False
    rows = squared.narrow(-1, 0, 1).through(node.result, mean)
    is_alike = (squared.shape[-1], squared.strides[-1]) == (x.shape[-1], x.strides[-1])
    return is_alike and rows == x.narrow(-1, 0, 1).broadcast(x.shape)


def _unit(up: Upstream, expression: Expression, dtype: torch.dtype) -> tuple[Ref, float] | None:
    """x and epsilon, if it is `x * rsqrt(mean(x * x) + epsilon)`."""
    for values, inverse in up.either_way(expression, "mul"):
        for total in up.operands(inverse, "rsqrt"):
            for mean, epsilon in up.either_way(total, "add"):
                x, first = up.origin(values, dtype), up.origin(values)
                is_number = isinstance(epsilon, float | int)
                if x and first and is_number and _is_mean_square(up, mean, first):
                    return x, float(epsilon)
    return None


def _gain(up: Upstream, expression: Expression, dtype: torch.dtype) -> tuple[Ref, bool] | None:
    """The weight, and whether one is added to it."""
    plus_one = [weight for weight, one in up.either_way(expression, "add") if one == 1]
    weight = up.origin(plus_one[0] if plus_one else expression, dtype)
    if weight is None or any(weight.strides[:-1]) or weight.strides[-1] != 1:
        return None
    return weight.permute([-1]), bool(plus_one)


def _norm(graph: Graph, out: Ref, x: Ref, eps: float, gain: tuple[Ref, bool] | None = None) -> Node:
    ones = {"dtype": x.dtype, "device": graph.device}
    weight, one_plus = gain or (graph.constant(torch.ones(x.shape[-1], **ones)), False)  # type: ignore[call-overload]
    # The heads of several tokens are often transposed before their norm.
    if order := memory_order(out):
        out, x = out.permute(order), x.permute(order)
    return Node.call(rms_norm, out, x=x, weight=weight, eps=eps, one_plus=one_plus)


def _is_readable(x: Ref) -> bool:
    return x.dtype in FLOAT_DTYPES and x.strides[-1] == 1 and len(x.shape) <= 4


def _as_norm(graph: Graph, node: Node, expression: Expression) -> Node | None:
    up, out = Upstream(graph, node), node.result
    for scaled, weight in up.either_way(expression, "mul"):
        unit = _unit(up, scaled, out.dtype)
        if unit and _is_readable(unit[0]) and (gain := _gain(up, weight, out.dtype)):
            return _norm(graph, out, *unit, gain)
    unit = _unit(up, expression, out.dtype)
    return _norm(graph, out, *unit) if unit and _is_readable(unit[0]) else None


def find_norms(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise), in_any_order=True):
        if norm := _as_norm(graph, node, expression):
            graph.replace(node, norm)
    for node in graph.forwards(aten.rms_norm.default):
        x, weight, eps, out = *(node.args[name] for name in ("input", "weight", "eps")), node.result
        gain = weight and _gain(Upstream(graph, node), weight, x.dtype)
        is_usual = len(node.args["normalized_shape"]) == 1 and eps is not None and out.is_dense
        is_alike = x.dtype == out.dtype and (gain or weight is None)
        if is_usual and is_alike and _is_readable(x):
            graph.replace(node, _norm(graph, out, x, eps, gain))


def _as_gated_norm(graph: Graph, node: Node, scaled: Expression, weight: Expression) -> Node | None:
    """`weight * unit(x * silu(gate))`, where each group of a row may have a norm of its own."""
    up, out = Upstream(graph, node), node.result
    flat = up.origin(scaled) if isinstance(scaled, Ref) else None
    unit, gain = up.node(flat, elementwise), _gain(up, weight, out.dtype)
    if flat is None or unit is None or gain is None or gain[1] or not unit.result.shape:
        return None
    shape, width = unit.result.shape, out.shape[-1]
    is_same = unit.result.is_dense and flat == unit.result.viewed(out.shape)
    group_shapes = [s for s in (shape[-1:], shape[-2:]) if math.prod(s) == width]
    if not is_same or flat.numel != unit.result.numel or not group_shapes:
        return None
    if (found := _unit(up, unit.result, unit.result.dtype)) is None:
        return None
    for values, activated in up.either_way(found[0], "mul"):
        for gates in up.operands(activated, "silu"):
            x, gate = up.origin(values, out.dtype), up.origin(gates, out.dtype)
            if x and gate and _is_readable(x) and _is_readable(gate):
                args = {"x": x, "gate": gate, "weight": gain[0].viewed(group_shapes[0])}
                y = out.viewed(shape)
                return Node.call(gated_norm, y, **args, eps=found[1], gate_first=True)
    return None


def find_gated_norms(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise)):
        for factors in Upstream(graph, node).either_way(expression, "mul"):
            if norm := _as_gated_norm(graph, node, *factors):
                graph.replace(node, norm)
                break


def _norm_before(graph: Graph, node: Node) -> tuple[Node, dict[str, object]] | None:
    """The norm that gives this product its input, and the arguments that would absorb it."""
    up, x = Upstream(graph, node), node.args["x"]
    norm = up.node(x, rms_norm)
    if norm is None or node.args.get("norm_weight") or x.numel != norm.result.numel:
        return None
    if not x.is_dense or (before := up.row_input(x, norm)) is None:
        return None
    return norm, {"x": before, "norm_weight": norm.args["weight"], **norm_kind(norm, "norm_")}


def fold_into_products(graph: Graph) -> None:
    for node in graph.forwards(linear, qkv_linear, four_linear, gated_linear, float_linear):
        if (found := _norm_before(graph, node)) is None:
            continue
        (norm, absorbed), x = found, node.args["x"]
        op, args, readers = node.op, node.args, graph.readers(x)
        if op is float_linear:
            is_first = node is min(readers, key=lambda reader: reader.place)
            weights = [ref for ref in node.reads if ref != x]
            # A shared expert may come before the router, which then moves up to the norm's place.
            can_move = len(graph.writers(node.result)) == 1 and not any(map(graph.writers, weights))
            if (is_first or can_move) and node.result.shape[-1] <= _MOST_FLOAT_ROWS:
                normed = {"normed": x} if len(readers) > 1 else {}
                stays, goes = (node, norm) if is_first else (norm, node)
                graph.replace(stays, Node.call(op, node.result, **args | absorbed | normed))
                graph.remove(goes)
            continue
        if op is linear:
            if node.result.shape[-1] > _MOST_ROWS_A_COLUMN * x.shape[-1]:
                continue
            op, args = qkv_linear, joint_arguments([node])
        if len(readers) == 1:
            graph.replace(node, Node.call(op, node.result, **args | absorbed))
