"""A norm after a block, the sum with the residual, and the norms around them, as one launch."""

from typing import Any

from ..._ops.dense import linear
from ..._ops.elementwise import elementwise
from ..._ops.float_linear import float_linear
from ..._ops.joint import gated_linear, qkv_linear
from ..._ops.norm import rms_norm
from ..._ops.norm_sum import norm_sum, serves_rows
from ..formulas import Expression
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, norm_kind, plain_formulas

_ABSORBING_NORMS = (linear, qkv_linear, gated_linear, float_linear)


def _is_like(ref: Expression, out: Ref) -> bool:
    """Whether it is rows like `out`'s, and as many."""
    if not isinstance(ref, Ref) or not ref.is_dense:
        return False
    return (ref.dtype, ref.numel, ref.shape[-1:]) == (out.dtype, out.numel, out.shape[-1:])


def _norm_giving(up: Upstream, ref: Expression, out: Ref) -> Node | None:
    norm = up.node(ref, rms_norm, alone=True)
    return norm if norm and _is_like(ref, out) and _is_like(norm.args["x"], out) else None


def _paired(up: Upstream, norm: Node, out: Ref) -> dict[str, Any]:
    """The arguments that would make the norm's input, if that is a sum of two other norms."""
    terms = [_norm_giving(up, t, out) for t in up.operands(norm.args["x"], "add", alone=True)]
    alike = [term.args for term in terms if term and norm_kind(term) == norm_kind(norm)]
    if len(alike) != 2 or not serves_rows(out.shape[-1], out.dtype, True, True):
        return {}
    x, other = (args["x"].viewed(out.shape) for args in alike)
    return {
        "x": x,
        "x_weight": alike[0]["weight"],
        "other": other,
        "other_weight": alike[1]["weight"],
    }


def _as_norm_sum(up: Upstream, total: Expression, out: Ref, scale: Ref | None) -> Node | None:
    terms = up.operands(total, "add", alone=True)
    for residual, normed in (terms, terms[::-1]) if terms else ():
        if _is_like(residual, out) and (norm := _norm_giving(up, normed, out)):
            args = norm.args | {"x": norm.args["x"].viewed(out.shape)} | _paired(up, norm, out)
            return Node.call(norm_sum, out, **args, residual=residual, scale=scale)
    return None


def _is_one_number(ref: Expression, out: Ref) -> bool:
    return isinstance(ref, Ref) and ref.dtype == out.dtype and not any(ref.strides)


def _take_next_norm(graph: Graph, node: Node) -> None:
    """Of several it takes one that no product could absorb, if there is such a one."""
    out = node.result
    norms = [
        reader
        for reader in graph.readers(out)
        if reader.op is rms_norm
        and norm_kind(reader) == norm_kind(node)
        and _is_like(reader.args["x"], out)
        and reader.args["x"].buffer == out.buffer
        and not graph.writers(reader.args["weight"])
        and len(graph.writers(out)) == len(graph.writers(reader.result)) == 1
    ]

    def could_be_absorbed(norm: Node) -> bool:
        return all(reader.op in _ABSORBING_NORMS for reader in graph.readers(norm.result))

    if norms and serves_rows(out.shape[-1], out.dtype, node.args["other"] is not None, True):
        norm = min(norms, key=lambda norm: (could_be_absorbed(norm), norm.place))
        more = {"next_weight": norm.args["weight"], "normed": norm.result.viewed(out.shape)}
        graph.replace(node, Node.call(norm_sum, out, **node.args | more))
        graph.remove(norm)


def find_norm_sums(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise)):
        up, out = Upstream(graph, node), node.result
        if not serves_rows(out.shape[-1], out.dtype, False, False):
            continue
        scaled = [
            (total, scale.viewed([1]))
            for total, scale in up.either_way(expression, "mul")
            if _is_like(total, out) and _is_one_number(scale, out) and expression[0] == "mul"
        ]
        total, scale = scaled[0] if scaled else (expression, None)
        if summed := _as_norm_sum(up, total, out, scale):
            graph.replace(node, summed)
    for node in graph.forwards(norm_sum):
        _take_next_norm(graph, node)
