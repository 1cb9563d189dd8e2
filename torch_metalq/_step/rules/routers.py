"""A top-k, with the softmax or sigmoid before it and the normalising after it, as one launch."""

from typing import Any

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.elementwise import elementwise
from ..._ops.experts import MOST_EXPERTS
from ..._ops.router import route
from ..formulas import CASTS
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, is_last


def _softmax_of(node: Node | None) -> Ref | None:
    if node is None or node.op is not aten._softmax.default:
        return None
    logits: Ref = node.args["self"]
    return logits if is_last(node.args["dim"], logits) else None


def _scored(up: Upstream, scores: Ref) -> tuple[Ref, str]:
    """The logits, and what makes the scores of them."""
    first = up.origin(scores) or scores
    softmax = up.node(first, aten._softmax.default)
    candidates: list[tuple[Any, str]] = [
        (softmax and first == softmax.result and _softmax_of(softmax), "softmax"),
        *((logits, "sigmoid") for logits in up.operands(scores, "sigmoid")),
        (scores, "none"),
    ]
    for logits, scoring in candidates:
        if logits and (logits := up.origin(logits)) and logits.is_dense:
            return logits, scoring
    return scores, "none"


def _is_normalising(graph: Graph, node: Node, weights: Ref) -> bool:
    """Whether it is `weights / weights.sum(-1, keepdim=True)`."""
    word, *operands = node.args["expression"]
    total = Upstream(graph, node).node(operands[-1], aten.sum.dim_IntList, alone=True)
    return (
        (word, operands[0]) == ("div", weights)
        and total is not None
        and total.args["self"] == weights
        and is_last(total.args["dim"], weights)
        and operands[1] == total.result.broadcast(weights.shape)
        and bool(total.args["keepdim"])
    )


def _absorbed(
    graph: Graph, weights: Ref, args: dict[str, Any]
) -> tuple[Node, dict[str, Any]] | None:
    """The node that the weights go through next, and the arguments that would do its work."""
    readers = sorted(graph.readers(weights), key=lambda reader: reader.place)
    if not readers or len(graph.writers(weights)) > 1 or len(readers[-1].results) != 1:
        return None
    last = readers[-1]
    if not last.results[0] or last.result != weights._replace(
        buffer=last.result.buffer, dtype=last.result.dtype
    ):
        return None
    if last.result.dtype not in FLOAT_DTYPES:
        return None
    is_raw = args["scoring"] == "none" and not args["normalize"]
    if len(readers) == 1 and is_raw and _softmax_of(last) == weights:
        return last, {"scoring": "softmax", "normalize": True}
    if last.op is not elementwise:
        return None
    word, *operands = last.args["expression"]
    if len(readers) == 1 and word in CASTS and operands == [weights]:
        return last, {}
    if len(readers) == 2 and _is_normalising(graph, last, weights):
        return last, {"normalize": True}
    return None


def find_routers(graph: Graph) -> None:
    for node in graph.forwards(aten.topk.default):
        scores, (weights, ids) = node.args["self"], node.outputs
        if not (
            node.args["largest"]
            and is_last(node.args["dim"], scores)
            and scores.dtype in FLOAT_DTYPES
            and all(ref.is_dense and ref.numel and ref.shape for ref in (scores, weights, ids))
            and scores.shape[-1] <= MOST_EXPERTS
        ):
            continue
        logits, scoring = _scored(Upstream(graph, node), scores)
        tokens = scores.numel // scores.shape[-1]
        shape = (tokens, ids.shape[-1])
        args: dict[str, Any] = {
            "logits": logits.viewed((tokens, scores.shape[-1])),
            "ids": ids.viewed(shape),
        }
        args |= {"scoring": scoring, "normalize": False}
        absorbed = []
        while found := _absorbed(graph, weights, args):
            absorbed.append(found[0])
            weights, args = found[0].result, args | found[1]
        graph.replace(node, Node.call(route, weights.viewed(shape), dtype=weights.dtype, **args))
        for later in reversed(absorbed):
            graph.remove(later)
