"""Looks from a node at what feeds it, through any views and casts between floats."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from ..._ops.elementwise import elementwise
from ..._ops.expression import CASTS
from ..formulas import Expression, is_operation
from ..graph import Graph
from ..tape import Node, Ref, map_refs, refs_in

aten = torch.ops.aten
_FLOAT_CASTS = {word for word, dtype in CASTS.items() if dtype.is_floating_point}


def memory_order(ref: Ref) -> list[int] | None:
    """The order of its leading dimensions in which it is dense, and then its last."""
    *leading, last = dims = list(range(len(ref.shape)))
    orders = (dims, [*sorted(leading, key=lambda dim: -ref.strides[dim]), last])
    return next((order for order in orders if ref.permute(order).is_dense), None)


def plain_formulas(
    nodes: Iterator[Node], in_any_order: bool = False
) -> Iterator[tuple[Node, Expression]]:
    """Those whose result one of our other operators could give: new, dense, and of floats."""
    for node in nodes:
        out = node.outputs[0]
        is_plain = node.results and not node.args["reduction"] and out.shape
        if (
            is_plain
            and out.dtype.is_floating_point
            and (memory_order(out) if in_any_order else out.is_dense)
        ):
            yield node, node.args["expression"]


def is_last(dims: Any, ref: Ref) -> bool:
    """Whether ATen's `dim` argument names the last dimension of `ref`, and no other."""
    return dims in (-1, [-1], len(ref.shape) - 1, [len(ref.shape) - 1])


def norm_kind(node: Node, prefix: str = "") -> dict[str, Any]:
    """A norm's settings, which an operator that absorbs it takes with the prefix `norm_`."""
    return {prefix + name: node.args[name] for name in ("eps", "one_plus")}


class Upstream:
    """Whatever it finds could be computed at `at` with the same result."""

    def __init__(self, graph: Graph, at: Node) -> None:
        self._graph, self._at = graph, at

    def node(self, ref: Expression, *ops: Any, alone: bool = False) -> Node | None:
        """The one that gives `ref`. With `alone`, only if a single node reads that."""
        node = self._graph.producer(ref, self._at) if isinstance(ref, Ref) else None
        if node is None or not any(node.op is op for op in ops):
            return None
        return None if alone and len(self._graph.readers(ref)) > 1 else node

    def formula(self, ref: Ref, alone: bool = False) -> Expression | None:
        """What `ref` holds, as an expression in its own shape."""
        node = self.node(ref, elementwise, alone=alone)
        if node is None or node.args["reduction"]:
            return None
        whole, expression = node.result, node.args["expression"]
        if ref == whole:
            return expression
        seen = {leaf: leaf.through(whole, ref) for leaf in refs_in(expression)}
        is_expressible = ref.dtype == whole.dtype and all(seen.values())
        return map_refs(expression, seen.__getitem__) if is_expressible else None

    def casts(self, expression: Expression, alone: bool = False) -> list[Expression]:
        """The expression, and in turn each that holds the same values but for rounding."""
        chain = [expression]
        while True:
            last = chain[-1]
            if isinstance(last, Ref) and (inner := self.formula(last, alone)) is not None:
                chain.append(inner)
            elif is_operation(last) and last[0] in _FLOAT_CASTS:
                chain.append(last[1])
            else:
                return chain

    def origin(self, expression: Expression, dtype: torch.dtype | None = None) -> Ref | None:
        """The earliest view of floats, or of that dtype, that it is a cast of."""
        for found in reversed(self.casts(expression)):
            is_floats = isinstance(found, Ref) and found.dtype.is_floating_point
            if is_floats and dtype in (None, found.dtype):
                view: Ref = found
                return view
        return None

    def operands(self, expression: Expression, word: str, alone: bool = False) -> tuple[Any, ...]:
        """Empty unless it is that operation."""
        last = self.casts(expression, alone)[-1]
        return tuple(last[1:]) if is_operation(last) and last[0] == word else ()

    def either_way(self, expression: Expression, word: str) -> list[tuple[Any, ...]]:
        """The two operands of an operation that commutes, in both orders."""
        pair = self.operands(expression, word)
        return [pair, pair[::-1]] if pair else []

    def factors(self, expression: Expression) -> list[tuple[Any, ...]]:
        """Those of a product of two views, in both orders."""
        pairs = self.either_way(expression, "mul")
        return [pair for pair in pairs if all(isinstance(factor, Ref) for factor in pair)]

    def turns(self, low: Ref, high: Ref) -> Iterator[tuple[Ref, Ref, Ref, Ref]]:
        """Each `(a, b, cos, sin)` for which they are `a * cos - b * sin`, `b * cos + a * sin`."""
        terms = {frozenset(self.operands(term, "mul")) for term in self.operands(high, "add")}
        for (a, cos), (b, sin) in product(*map(self.factors, self.operands(low, "sub") or (0, 0))):
            if terms == {frozenset((b, cos)), frozenset((a, sin))}:
                yield a, b, cos, sin

    def pieces(self, ref: Expression) -> list[Ref]:
        """Those that were concatenated along its last dimension; empty if none were."""
        node = self.node(ref, aten.cat.default)
        if node is None or ref != node.result or not is_last(node.args["dim"], ref):
            return []
        return [piece for piece in node.args["tensors"] if piece.numel]

    def row_input(self, ref: Ref, node: Node) -> Ref | None:
        """The `x` of an operator on rows, indexed as `ref` indexes whole rows of its result."""
        width = node.result.shape[-1]
        starts = (ref.offset, *ref.strides[:-1])
        if (ref.shape[-1], ref.strides[-1]) != (width, 1) or any(s % width for s in starts):
            return None
        x: Ref | None = node.args["x"].through(node.result, ref)
        return x
