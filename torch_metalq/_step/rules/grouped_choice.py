"""DeepSeek's ways to choose experts from the best groups of them.

V3 goes by a sigmoid plus a bias, and ranks a group by its best two. V2 goes by a softmax, and ranks
a group by its best.
"""

import math
from collections.abc import Callable
from typing import Any

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.elementwise import elementwise
from ..._ops.router import MOST_GROUPS
from ..formulas import Expression, cast
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, is_last

# From the groups' scores to their members' merits, if they are scored in one certain way.
_Ranking = Callable[[Upstream, Ref], Ref | None]


def _top(up: Upstream, ref: Ref, output: int) -> Node | None:
    """The top-k along the last dimension whose values (0) or indices (1) `ref` is."""
    node = up.node(ref, aten.topk.default)
    if node is None or ref != node.results[output] or not node.args["largest"]:
        return None
    return node if is_last(node.args["dim"], ref) else None


def _by_best_two(up: Upstream, scores: Ref) -> Ref | None:
    total = up.node(scores, aten.sum.dim_IntList)
    if total is None or scores != total.result:
        return None
    terms = total.args["self"]
    two = _top(up, terms, 0) if is_last(total.args["dim"], terms) else None
    return two.args["self"] if two and two.args["k"] == 2 else None


def _by_best(up: Upstream, scores: Ref) -> Ref | None:
    best = up.node(scores, aten.max.dim)
    if best is None or scores != best.result:
        return None
    members: Ref = best.args["self"]
    return members if is_last(best.args["dim"], members) else None


def _is_zeros(graph: Graph, expression: Expression) -> bool:
    word, *operands = expression
    if (word, *operands) != cast(source := operands[0], FLOAT_DTYPES[0]):
        return False
    return bool((graph.sole_value(source) if isinstance(source, Ref) else source) == 0)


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


def _groups_kept(
    graph: Graph, at: Node, mask: Ref, merits: Ref, ranking: _Ranking
) -> tuple[int, int] | None:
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
    if not best or best.args["self"].shape != (tokens, groups):
        return None
    members = merits.viewed((tokens, groups, experts // groups))
    is_as_said = ranking(up, best.args["self"]) == members and members.shape[2] > 1
    return (groups, best.args["k"]) if is_as_said and groups <= MOST_GROUPS else None


def _before_grouping(
    graph: Graph, top: Node, ranking: _Ranking, ruled_out: float
) -> tuple[Ref, int, int] | None:
    """The merits before any was set to `ruled_out`, the groups, and how many of them are kept."""
    up, choice = Upstream(graph, top), top.args["self"]
    if not (operands := up.operands(choice, "where")):
        return choice, 1, 1
    is_out, filling, merits = operands
    masks = [mask for kept in up.operands(is_out, "not") for mask in up.operands(kept, "bool")]
    if filling != ruled_out or not masks or not all(type(r) is Ref for r in (masks[0], merits)):
        return None
    counts = _groups_kept(graph, top, masks[0], merits, ranking) if merits.is_dense else None
    return counts and (merits, *counts)


def zeroed_groups(graph: Graph, top: Node) -> tuple[Ref, dict[str, int]] | None:
    """The scores before all but the best groups became zeros, and the router's arguments."""
    found = len(top.result.shape) == 2 and _before_grouping(graph, top, _by_best, 0)
    return (found[0], {"groups": found[1], "top_groups": found[2]}) if found else None


def biased_choice(graph: Graph, top: Node) -> tuple[Node, dict[str, Any]] | None:
    """The node that gathers the weights of this top-k's choice, and the router's arguments."""
    up, (values, ids) = Upstream(graph, top), top.outputs
    if len(ids.shape) != 2 or graph.readers(values):
        return None
    if not (found := _before_grouping(graph, top, _by_best_two, -math.inf)):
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
