"""Rotary embeddings become one launch, and then go inside attention with the heads' norms."""

from typing import Any

from ..._ops.elementwise import elementwise
from ..._ops.float_attention import float_attention
from ..._ops.norm import rms_norm
from ..._ops.rotary import rotary
from ..formulas import Expression, cast, formula
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, memory_order, norm_kind, plain_formulas

# x, the cosines and the sines, each in the shape of the result.
_Rotation = tuple[Ref, Ref, Ref]


def _halves(x: Ref) -> tuple[Ref, Ref]:
    half = x.shape[-1] // 2
    return x.narrow(-1, 0, half), x.narrow(-1, half, x.shape[-1] - half)


def _rotated_whole(up: Upstream, expression: Expression) -> _Rotation | None:
    """`x * cos + cat(-second, first) * sin`."""
    for straight, crossed in up.either_way(expression, "add"):
        for swapped, sin in up.factors(crossed):
            if len(pieces := up.pieces(swapped)) != 2:
                continue
            for x, cos in up.factors(straight):
                first, second = _halves(x)
                if pieces[1] == first and up.operands(pieces[0], "neg") == (second,):
                    return x, cos, sin
    return None


def _rotated_by_halves(up: Upstream, pieces: list[Ref]) -> _Rotation | None:
    """`cat(first * cos - second * sin, second * cos + first * sin)`, with angles half as wide."""
    for first, second, cos, sin in up.turns(*pieces):
        if x := first.adjoined(second):
            return x, cos, sin
    return None


def _angles(graph: Graph, before: Node, angles: Ref, width: int) -> Ref:
    """`[batch, heads, tokens, R or R / 2]` as the operator's `[batch or 1, tokens, R]`."""
    (batch, _, tokens, own), (by_sequence, _, by_token, step) = angles.shape, angles.strides
    shape = (batch if by_sequence else 1, tokens, width)
    spread = angles.strided((*shape[:2], width // own, own), (by_sequence, by_token, 0, step))
    if spread.is_dense:
        return spread.viewed(shape)
    copy = graph.temporary(spread.dtype, spread.shape)
    graph.insert(formula(copy, cast(spread, spread.dtype)), before)
    return copy.viewed(shape)


def _replace_by_rotary(graph: Graph, node: Node, rotation: _Rotation) -> None:
    out = node.result
    if len(out.shape) != 4 or memory_order(out) is None:
        return
    # The heads, which share the angles, may come before the tokens or after them.
    _, by_first, by_second, _ = rotation[1].strides
    has_tokens_first = by_first or (not by_second and out.shape[1] == 1)
    order = [0, 2, 1, 3] if has_tokens_first else [0, 1, 2, 3]
    x, cos, sin = (ref.permute(order) for ref in rotation)
    width, out = x.shape[-1], out.permute(order)
    is_shared = cos.strides[1] == sin.strides[1] == 0 and cos.strides[0] == sin.strides[0]
    is_alike = x.dtype == cos.dtype == sin.dtype == out.dtype
    if not (is_shared and is_alike and width % 2 == 0 and x.strides[-1] == 1):
        return
    cos, sin = (_angles(graph, node, angles, width) for angles in (cos, sin))
    if out.is_dense:
        graph.replace(node, Node.call(rotary, out, x=x, cos=cos, sin=sin))
        return
    # Its readers may need their layout. Attention does not, and looks through the copy.
    dense = graph.temporary(out.dtype, out.shape)
    graph.insert(Node.call(rotary, dense, x=x, cos=cos, sin=sin), node)
    graph.replace(node, formula(node.result, cast(dense.permute(order), out.dtype)))


def _uncopied(up: Upstream, ref: Ref) -> Ref:
    return up.origin(ref, ref.dtype) or ref


def _widen_rotary(graph: Graph, node: Node, pieces: list[Ref]) -> None:
    """`cat(rotary(x[..., :R]), x[..., R:])`."""
    up = Upstream(graph, node)
    turned = up.node(first := _uncopied(up, pieces[0]), rotary)
    if turned is None or first != turned.result or not node.result.is_dense:
        return
    if x := turned.args["x"].adjoined(pieces[1]):
        graph.replace(node, Node.call(rotary, node.result, **turned.args | {"x": x}))


def find_rotations(graph: Graph) -> None:
    for node, expression in plain_formulas(graph.backwards(elementwise), in_any_order=True):
        if rotation := _rotated_whole(Upstream(graph, node), expression):
            _replace_by_rotary(graph, node, rotation)
    for node in graph.forwards(aten.cat.default):
        up = Upstream(graph, node)
        if len(pieces := up.pieces(node.result)) != 2:
            continue
        if rotation := _rotated_by_halves(up, pieces):
            _replace_by_rotary(graph, node, rotation)
        else:
            _widen_rotary(graph, node, pieces)


def _undone(
    up: Upstream, vectors: list[Ref], op: Any, shared: tuple[str, ...]
) -> tuple[list[Ref], list[Node]] | None:
    """The vectors as they were before `op`, if each went through it with the same `shared`."""
    vectors = [_uncopied(up, ref) for ref in vectors]
    nodes = [node for ref in vectors if (node := up.node(ref, op))]
    if len(nodes) < len(vectors) or len({tuple(n.args[s] for s in shared) for n in nodes}) > 1:
        return None
    if op is rotary and [node.result for node in nodes] != vectors:
        return None
    before = [x for x in map(up.row_input, vectors, nodes) if x]
    return (before, nodes) if len(before) == len(vectors) else None


def _value_norm(up: Upstream, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that would absorb the values' norm. It must be of the others' kind."""
    if not args["values"] or not (found := _undone(up, [args["values"]], rms_norm, ())):
        return {}
    (values,), (norm,) = found
    kind = norm_kind(norm, "norm_")
    if args["query_norm"] and not kind.items() <= args.items():
        return {}
    return {"values": values, "value_norm": norm.args["weight"], **kind}


def fold_into_attention(graph: Graph) -> None:
    for node in graph.forwards(float_attention):
        up, args = Upstream(graph, node), dict(node.args)
        names = ["queries", "keys"] if args["keys"] else ["queries"]
        vectors = [args[name] for name in names]
        if found := _undone(up, vectors, rotary, ("cos", "sin")):
            vectors, (first, *_) = found
            args |= {"cos": first.args["cos"], "sin": first.args["sin"]}
        if found := _undone(up, vectors, rms_norm, ("eps", "one_plus")):
            vectors, norms = found
            args |= zip(("query_norm", "key_norm"), (n.args["weight"] for n in norms), strict=False)
            args |= norm_kind(norms[0], "norm_")
        args |= zip(names, vectors, strict=True)
        args |= _value_norm(up, args)
        graph.replace(node, Node.call(float_attention, node.result, **args))
