"""What is left between the larger operators goes to the elementwise kernel, in few launches."""

from typing import Any

from ..._ops.elementwise import elementwise
from ..._ops.expression import CASTS
from ..formulas import Expression, as_stored, cast, fits_the_kernel, formula
from ..graph import Graph
from ..tape import Node, Ref, map_refs, refs_in
from .upstream import Upstream, aten

# One thread does the whole of a reduction.
_LONGEST_REDUCTION = 64
_REDUCTIONS = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), "sum"),
    **dict.fromkeys((aten.max.default, aten.amax.default), "max"),
    aten.mean.dim: "mean",
}


def _copied(node: Node) -> Ref | None:
    """What the node is a plain copy of."""
    out = node.results[0] if node.results else None
    if out is None:
        return None
    if node.op is elementwise:
        word, *sources = node.args["expression"]
        sources = sources if word in CASTS else []
    else:
        sources = [piece for piece in node.args["tensors"] if piece.numel]
    if len(sources) != 1 or not isinstance(source := sources[0], Ref):
        return None
    # Whoever asked for the copy may need its layout.
    return source if (source.dtype, source.strides) == (out.dtype, out.strides) else None


def _lasts(graph: Graph, refs: list[Ref], first: Node, result: Ref) -> bool:
    """Whether `refs` keep their values from `first` for as long as `result` is read."""
    last = max(graph.readers(result), key=lambda reader: reader.place, default=first)
    written = {ref.buffer for ref in last.writes}
    return graph.is_unchanged(refs, first, last) and not written & {ref.buffer for ref in refs}


def drop_copies(graph: Graph) -> None:
    for node in graph.forwards(elementwise, aten.cat.default):
        source = _copied(node)
        if source is None or not graph.buffers[source.buffer].is_temporary or source.offset:
            continue
        if _lasts(graph, [source], node, node.result) and graph.can_redirect(node.result, source):
            graph.redirect(node.result, source)


def share_repeats(graph: Graph) -> None:
    """Each layer may work the same thing out again, such as a table of angles."""
    seen: dict[tuple[Any, ...], Node] = {}
    for node in graph.forwards(elementwise):
        if not node.results or len(graph.writers(node.result)) > 1:
            continue
        # By its text, since 1 == 1.0.
        key = (repr(node.args), *node.result[1:])
        first = seen.setdefault(key, node)
        if first is node or not graph.writers(first.result):
            seen[key] = node
            continue
        is_current = graph.is_unchanged(node.reads, first, node)
        if is_current and graph.can_redirect(node.result, first.result):
            graph.redirect(node.result, first.result)


def _copies_for(node: Node) -> list[Node]:
    out, pieces = node.result, [piece for piece in node.args["tensors"] if piece.numel]
    dim = node.args["dim"] % len(out.shape)
    if node.op is aten.stack.default:
        pieces = [piece.unsqueeze(dim) for piece in pieces]
    if len(set(pieces)) == 1:
        size, step = pieces[0].shape[dim], out.strides[dim]
        shape = (*out.shape[:dim], len(pieces), size, *out.shape[dim + 1 :])
        split = out.strided(shape, (*out.strides[:dim], size * step, *out.strides[dim:]))
        return [formula(split, cast(pieces[0].unsqueeze(dim).broadcast(shape), out.dtype))]
    sizes = [piece.shape[dim] for piece in pieces]
    return [
        formula(out.narrow(dim, sum(sizes[:i]), sizes[i]), cast(piece, out.dtype), is_new=False)
        for i, piece in enumerate(pieces)
    ]


def _fits(node: Node) -> bool:
    return fits_the_kernel(node.outputs[0], node.args["expression"])


def lower_concatenations(graph: Graph) -> None:
    for node in graph.forwards(aten.cat.default, aten.stack.default):
        if node.result.dtype not in CASTS.values():
            continue
        if (copies := _copies_for(node)) and all(map(_fits, copies)):
            for copy in copies:
                graph.insert(copy, node)
            graph.remove(node)


def _as_reduction(node: Node) -> Node | None:
    x, out, kind = node.args["self"], node.result, _REDUCTIONS[node.op]
    rank = len(x.shape)
    dims = {dim % max(1, rank) for dim in node.args.get("dim") or range(rank)}
    long = [dim for dim in dims if rank and x.shape[dim] > 1]
    if not rank or len(long) > 1 or not x.numel or not out.is_dense:
        return None
    reduced = long[0] if long else min(dims)
    x = x.permute([*(dim for dim in range(rank) if dim not in dims), reduced])
    size = x.shape[-1]
    if size > _LONGEST_REDUCTION or x.dtype.is_floating_point != out.dtype.is_floating_point:
        return None
    expression = ("div", x, size) if kind == "mean" else x
    return formula(out.viewed(x.shape[:-1]), expression, "max" if kind == "max" else "sum")


def lower_reductions(graph: Graph) -> None:
    for node in graph.forwards(*_REDUCTIONS):
        if (reduction := _as_reduction(node)) and _fits(reduction):
            graph.replace(node, reduction)


def _inlined(graph: Graph, node: Node, leaf: Ref) -> Expression | None:
    """The node's expression, with the formula that gives `leaf` in place of that."""
    if any(reader.op is not elementwise for reader in graph.readers(leaf)):
        return None
    if (inner := Upstream(graph, node).formula(leaf)) is None:
        return None
    (out,) = node.outputs
    # One thread could overwrite what another has yet to read.
    if any(ref.buffer == out.buffer and ref != out for ref in refs_in(inner)):
        return None
    stored = as_stored(inner, leaf.dtype)
    merged = map_refs(node.args["expression"], lambda ref: stored if ref == leaf else ref)
    return merged if fits_the_kernel(out, merged) else None


def _in_shape_of_source(graph: Graph, node: Node, leaf: Ref) -> tuple[Node, Ref] | None:
    """The node and the leaf, in the shape in which that was made, whose strides may need it."""
    source = Upstream(graph, node).node(leaf, elementwise)
    if source is None or node.args["reduction"] or (whole := source.result).shape == leaf.shape:
        return None
    if not (whole.is_dense and leaf == whole.viewed(leaf.shape) and leaf.numel == whole.numel):
        return None
    seen = {ref: ref.through(leaf, whole) for ref in (*node.reads, *node.outputs)}
    return (node.mapped(seen.__getitem__), whole) if all(seen.values()) else None


def _merged(graph: Graph, node: Node, leaf: Ref) -> Node | None:
    expression = _inlined(graph, node, leaf)
    if expression is None and (reshaped := _in_shape_of_source(graph, node, leaf)):
        node, expression = reshaped[0], _inlined(graph, *reshaped)
    args = node.args | {"expression": expression}
    return None if expression is None else Node(elementwise, args, node.results, node.writes)


def merge_formulas(graph: Graph) -> None:
    for node in graph.forwards(elementwise):
        # A change of shape changes the leaves, so they go by their buffers.
        for buffer in [leaf.buffer for leaf in dict.fromkeys(node.reads)]:
            leaves = (leaf for leaf in node.reads if leaf.buffer == buffer)
            if new := next(filter(None, (_merged(graph, node, leaf) for leaf in leaves)), None):
                graph.replace(node, new)
                node = new
