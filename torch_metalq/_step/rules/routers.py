"""A top-k, with the scoring before it and the normalising and scaling after it, as one launch."""

from typing import Any

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.elementwise import elementwise
from ..._ops.experts import MOST_EXPERTS
from ..._ops.expression import CASTS
from ..._ops.router import route
from ..formulas import Expression
from ..graph import Graph
from ..tape import Node, Ref
from .grouped_choice import biased_choice, zeroed_groups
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


def _choice(graph: Graph, top: Node) -> tuple[Ref, dict[str, Any]]:
    """The logits, and the arguments that lead from them to this top-k's choice."""
    up = Upstream(graph, top)
    if grouped := zeroed_groups(graph, top):
        logits, scoring = _scored(up, grouped[0])
        if scoring == "softmax":
            return logits, {"scoring": scoring, **grouped[1]}
    logits, scoring = _scored(up, top.args["self"])
    return logits, {"scoring": scoring}


def _normalising_eps(graph: Graph, node: Node, weights: Ref) -> float | None:
    """Epsilon, if it is `weights / (weights.sum(-1, keepdim=True) + epsilon)`."""
    up, (word, *operands) = Upstream(graph, node), node.args["expression"]
    divisor, eps = up.operands(operands[-1], "add", alone=True) or (operands[-1], 0.0)
    total = up.node(divisor, aten.sum.dim_IntList, alone=True)
    is_as_said = (
        (word, operands[0]) == ("div", weights)
        and isinstance(eps, float)
        and total is not None
        and total.args["self"] == weights
        and is_last(total.args["dim"], weights)
        and divisor == total.result.broadcast(weights.shape)
        and total.args["keepdim"]
    )
    return eps if is_as_said else None


def _scaling(graph: Graph, node: Node, factor: Expression, ids: Ref) -> dict[str, Any]:
    """The argument that would multiply by it: a number, or each chosen expert's own."""
    if isinstance(factor, float | int):
        return {"scale": float(factor)}
    look_up = Upstream(graph, node).node(factor, aten.index.Tensor)
    if look_up is None or factor != look_up.result or look_up.args["indices"] != [ids]:
        return {}
    table = look_up.args["self"]
    is_plain = table.dtype in FLOAT_DTYPES and table.strides == (1,) and not graph.writers(table)
    return {"expert_scales": table} if is_plain and len(graph.writers(ids)) == 1 else {}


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
    is_scaled = "scale" in args or "expert_scales" in args
    is_raw = args["scoring"] == "none" and not args["normalize"] and not is_scaled
    if len(readers) == 1 and is_raw and _softmax_of(last) == weights:
        return last, {"scoring": "softmax", "normalize": True}
    if last.op is not elementwise:
        return None
    word, *operands = last.args["expression"]
    if len(readers) == 1 and word in CASTS and operands == [weights]:
        return last, {}
    if len(readers) == 1 and word == "mul" and operands.count(weights) == 1:
        operands.remove(weights)
        more = _scaling(graph, last, operands[0], args["ids"].viewed(weights.shape))
        table = more.get("expert_scales")
        fits = table is None or table.shape == args["logits"].shape[1:]
        return (last, more) if more and fits and not more.keys() & args.keys() else None
    if len(readers) == 2 and not is_scaled and not args.get("eps"):
        eps = _normalising_eps(graph, last, weights)
        if eps == 0 or (eps and "bias" in args and not args["normalize"]):
            return last, {"normalize": True, "eps": eps}
    return None


def find_routers(graph: Graph) -> None:
    # Backwards, since a choice among groups has top-ks of its own.
    for node in graph.backwards(aten.topk.default):
        scores, (weights, ids) = node.args["self"], node.outputs
        if not (
            node.args["largest"]
            and is_last(node.args["dim"], scores)
            and scores.dtype in FLOAT_DTYPES
            and all(ref.is_dense and ref.numel and ref.shape for ref in (scores, weights, ids))
            and scores.shape[-1] <= MOST_EXPERTS
        ):
            continue
        logits, choice = _choice(graph, node)
        tokens = scores.numel // scores.shape[-1]
        shape = (tokens, ids.shape[-1])
        args: dict[str, Any] = {
            "logits": logits.viewed((tokens, scores.shape[-1])),
            "ids": ids.viewed(shape),
        }
        args |= choice | {"normalize": False}
        absorbed = []
        if biased := biased_choice(graph, node):
            absorbed.append(biased[0])
            weights, args = biased[0].result, args | biased[1]
        while found := _absorbed(graph, weights, args):
            absorbed.append(found[0])
            weights, args = found[0].result, args | found[1]
        graph.replace(node, Node.call(route, weights.viewed(shape), dtype=weights.dtype, **args))
        for later in reversed(absorbed):
            graph.remove(later)
