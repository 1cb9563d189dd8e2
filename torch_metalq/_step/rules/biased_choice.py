"""DeepSeek's way to choose experts: by a sigmoid plus a bias, from the best groups of them."""

import math
from typing import Any

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.elementwise import elementwise
from ..._ops.router import MOST_GROUPS
from ..formulas import Expression, cast
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, is_last


def _top(up: Upstream, ref: Ref, output: int) -> Node | None:
    """The top-k along the last dimension whose values (0) or indices (1) `ref` is."""
    node = up.node(ref, aten.topk.default)
    if node is None or ref != node.results[output] or not node.args["largest"]:
        return None
    return node if is_last(node.args["dim"], ref) else None


def _is_zeros(graph: Graph, expression: Expression) -> bool:
    word, *operands = expression
    if (word, *operands) != cast(source := operands[0], FLOAT_DTYPES[0]):
        return False
    if not isinstance(source, Ref):
        return bool(source == 0)
    buffer = graph.buffers[source.buffer]
    return buffer.is_constant and buffer.storage is not None and not source.on(buffer.storage).any()


def _marked(graph: Graph, marks: Ref, at: Node) -> Ref | None:
    """The indices at which ones were scattered over zeros."""
    writers = sorted(graph.writers(marks), key=lambda node: node.place)
    if [node.op for node in writers] != [elementwise, aten.scatter_.value]:
        return None
    zeros, scatter = writers
    is_as_said = (
        zeros.outputs in ([marks], [marks.viewed([marks.numel])])
        and scatter.outputs == [marks]
        and _is_zeros(graph, zeros.args["expression"])
        and is_last(scatter.args["dim"], marks)
        and scatter.args["value"] == 1
        and scatter.place < at.place
    )
    return scatter.args["index"] if is_as_said else None


def _groups_kept(graph: Graph, at: Node, mask: Ref, merits: Ref) -> tuple[int, int] | None:
    """How many groups there are, and for how many of the best `mask` is set."""
    up, (tokens, experts) = Upstream(graph, at), merits.shape
    spread = mask.unsqueeze(1)
    if (copy := up.node(mask, elementwise)) and mask == copy.result.viewed(merits.shape):
        word, spread, *_ = copy.args["expression"]
        if word != "float32" or not isinstance(spread, Ref) or not copy.result.is_dense:
            return None
        at = copy
    if len(spread.shape) != 3 or spread.shape[0] != tokens or spread.strides[2]:
        return None
    groups = spread.shape[1]
    indices = _marked(graph, spread.permute([0, 1]), at)
    best = indices and _top(up, indices, 1)
    total = best and up.node(best.args["self"], aten.sum.dim_IntList)
    two = total and _top(up, total.args["self"], 0)
    is_as_said = (
        best
        and total
        and two
        and best.args["self"] == total.result
        and total.result.shape == (tokens, groups)
        and is_last(total.args["dim"], total.args["self"])
        and two.args["k"] == 2
        and two.args["self"] == merits.viewed((tokens, groups, experts // groups))
    )
    return (groups, best.args["k"]) if best and is_as_said and groups <= MOST_GROUPS else None


def _before_grouping(graph: Graph, top: Node) -> tuple[Ref, int, int] | None:
    """The merits before any group was ruled out, the groups, and how many of them are kept."""
    up, choice = Upstream(graph, top), top.args["self"]
    if not (operands := up.operands(choice, "where")):
        return choice, 1, 1
    is_out, filling, merits = operands
    masks = [mask for kept in up.operands(is_out, "not") for mask in up.operands(kept, "bool")]
    if filling != -math.inf or not masks or not all(type(r) is Ref for r in (masks[0], merits)):
        return None
    counts = _groups_kept(graph, top, masks[0], merits) if merits.is_dense else None
    return counts and (merits, *counts)


def biased_choice(graph: Graph, top: Node) -> tuple[Node, dict[str, Any]] | None:
    """The node that gathers the weights of this top-k's choice, and the router's arguments."""
    up, (values, ids) = Upstream(graph, top), top.outputs
    if len(ids.shape) != 2 or graph.readers(values) or not (found := _before_grouping(graph, top)):
        return None
    merits, groups, top_groups = found
    gathers = {
        node.args["self"]: node
        for node in graph.readers(ids)
        if node.op is aten.gather.default
        and node.args["index"] == ids
        and is_last(node.args["dim"], ids)
        and graph.is_unchanged([ids, node.args["self"]], top, node)
    }
    for scores, added in up.either_way(merits, "add"):
        logits = next(map(up.origin, up.operands(scores, "sigmoid")), None)
        bias = up.origin(added)
        if scores in gathers and logits and logits.is_dense and bias and not bias.strides[0]:
            args = {"logits": logits, "scoring": "sigmoid", "bias": bias.permute([1])}
            return gathers[scores], args | {"groups": groups, "top_groups": top_groups}
    return None
