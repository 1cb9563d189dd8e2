"""A short convolution and a state space each become one launch, which writes the state in place."""

from typing import Any, NamedTuple

import torch

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.elementwise import elementwise
from ..._ops.short_conv import MOST_TAPS, short_conv
from ..._ops.state_space import state_space_step
from ..formulas import Expression
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, plain_formulas

_PLAIN_CONVOLUTION = {"stride": [1], "dilation": [1], "transposed": False}


def _only(nodes: list[Node], op: Any) -> Node | None:
    return nodes[0] if len(nodes) == 1 and nodes[0].op is op else None


def _shifting(graph: Graph, window: Ref) -> tuple[Node, Ref, Ref] | None:
    """If `window` is a state and its inputs: the node that moves the state on, and those two."""
    for node in graph.readers(window):
        if node.op is not elementwise or not node.writes:
            continue
        up, (state,) = Upstream(graph, node), node.writes
        if len(pieces := up.pieces(window)) != 2 or pieces[0] != state:
            continue
        latest = window.narrow(-1, pieces[1].shape[-1], state.shape[-1])
        if latest in up.casts(node.args["expression"]):
            return node, state, pieces[1]
    return None


def _is_within(view: Ref, width: int, columns: range) -> bool:
    """Whether a view of dense rows reads only those columns."""
    first = view.offset % width
    steps = zip(view.shape, view.strides, strict=True)
    return (
        first in columns and first + sum((n - 1) * (step % width) for n, step in steps) in columns
    )


def _replace_convolution(graph: Graph, node: Node) -> None:
    window, weight, bias, out = *(node.args[n] for n in ("input", "weight", "bias")), node.result
    if len(window.shape) != 3 or (found := _shifting(graph, window)) is None:
        return
    shift, state, x = found
    batch, channels, taps = state.shape
    parameters = [weight, *filter(None, [bias])]
    # Nothing may want the results before the tokens', or those after them that padding adds.
    tokens, first, readers = x.shape[-1], 1 + node.args["padding"][0], graph.readers(out)
    reads = [ref for n in readers for ref in n.reads if ref.buffer == out.buffer]
    if not (
        all(node.args[name] == value for name, value in _PLAIN_CONVOLUTION.items())
        and (node.args["groups"], weight.shape) == (channels, (channels, 1, taps))
        and all(ref.dtype == out.dtype and ref.is_dense for ref in (state, out, *parameters))
        and (x.dtype, x.strides[1]) == (out.dtype, 1)
        and out.dtype in FLOAT_DTYPES
        and taps <= MOST_TAPS
        and not any(map(graph.writers, parameters))
        and all(_is_within(ref, out.shape[-1], range(first, first + tokens)) for ref in reads)
        # The result is transposed, which another library's operator might notice.
        and (tokens == 1 or all(reader.op is elementwise for reader in readers))
    ):
        return
    y = graph.temporary(out.dtype, (batch, tokens, channels))
    as_out = y.permute([0, 2, 1]).narrow(-1, -first, out.shape[-1])
    if graph.can_redirect(out, as_out):
        args = {"x": x.permute([0, 2, 1]), "state": state, "weight": weight, "bias": bias}
        graph.replace(shift, Node.call(short_conv, y, **args))
        graph.redirect(out, as_out)


def find_convolutions(graph: Graph) -> None:
    for node in graph.forwards(aten.convolution.default):
        _replace_convolution(graph, node)
    for node in graph.forwards(short_conv):
        y, readers = node.result, graph.readers(node.result)
        for reader, expression in plain_formulas(r for r in readers if r.op is elementwise):
            out, is_alone = reader.result, len(readers) == len(graph.writers(y)) == 1
            is_whole = (out.dtype, out.numel) == (y.dtype, y.numel)
            is_silu = expression == ("silu", y.viewed(out.shape))
            if is_alone and is_whole and is_silu and not node.args["silu"]:
                args = node.args | {"silu": True}
                graph.replace(node, Node.call(short_conv, out.viewed(y.shape), **args))
                graph.remove(reader)
                break


class _Update(NamedTuple):
    """The factors of Mamba-2's new state, each spread to the state's shape."""

    log_rate: Expression
    # What the softplus is taken of.
    time_step: Expression
    x: Expression
    inward: Expression


def _as_update(up: Upstream, expression: Expression, state: Ref) -> _Update | None:
    """`state * exp(dt * -exp(log_rate)) + dt * inward * x`, where dt is a softplus."""
    match [up.operands(term, "mul") for term in up.operands(expression, "add")]:
        case [(old, fade), (weighed, x)] if up.origin(old) == state:
            exponents = up.operands(fade, "exp")
        case _:
            return None
    match [up.operands(product, "mul") for product in (*exponents, weighed)]:
        case [(dt, rate), (same_dt, inward)]:
            steps = up.operands(dt, "softplus")
            logs = [log for size in up.operands(rate, "neg") for log in up.operands(size, "exp")]
            if logs and steps and steps == up.operands(same_dt, "softplus"):
                return _Update(logs[0], steps[0], x, inward)
    return None


def _varying(ref: Ref | None, *dims: int) -> Ref | None:
    """It with those dimensions alone, if it is the same along the others."""
    if ref is None or any(step for dim, step in enumerate(ref.strides) if dim not in dims):
        return None
    return ref.permute(dims)


def _as_rows(ref: Ref | None) -> Ref | None:
    """`[batch, ...]` as `[batch, n]`, if each sequence's values are adjacent."""
    if ref is None or not ref.permute(range(1, len(ref.shape))).is_dense:
        return None
    return ref.strided((ref.shape[0], ref.numel // ref.shape[0]), (ref.strides[0], 1))


def _by_group(up: Upstream, ref: Ref | None, groups: int, dtype: torch.dtype) -> Ref | None:
    """From `[batch, heads, N]` to the `[batch, groups * N]` that it repeats, if it does."""
    if ref is None:
        return None
    (batch, heads, size), (outer, step, inner) = ref.shape, ref.strides
    shape, strides = (batch, groups, heads // groups, size), (outer, heads // groups * step)
    split = ref.strided(shape, (*strides, step, inner))
    return _as_rows(_varying(up.origin(split, dtype), 0, 1, 3))


def _readout(graph: Graph, write: Node) -> tuple[Node, Ref, Expression, Expression] | None:
    """The node of `new_state @ outward + x * skip`, and those three."""
    (state,), new = write.writes, Upstream(graph, write).casts(write.args["expression"])[-1]
    batch, heads, head_size, size = state.shape
    for product in graph.forwards(aten.bmm.default):
        matrices, vectors, y = product.args["self"], product.args["mat2"], product.result
        if y.shape != (batch * heads, head_size, 1) or matrices.numel != state.numel:
            continue
        up = Upstream(graph, product)
        if not matrices.is_dense or up.casts(matrices.viewed(state.shape))[-1] != new:
            continue
        total, (step, inner, _) = _only(graph.readers(y), elementwise), vectors.strides
        if total is None or not any(plain_formulas(iter([total]))):
            return None
        outward = vectors.strided((batch, heads, size), (heads * step, step, inner))
        word, read, *rest = total.args["expression"]
        is_sum = (word, read) == ("add", y.viewed(state.shape[:3]))
        factors = Upstream(graph, total).operands(rest[0], "mul") if is_sum else ()
        is_current = graph.is_unchanged([outward], product, total)
        return (total, outward, factors[0], factors[1]) if factors and is_current else None
    return None


def _replace_state_space(graph: Graph, write: Node) -> None:
    (state,), before = write.writes, Upstream(graph, write)
    update = _as_update(before, write.args["expression"], state)
    if update is None or (readout := _readout(graph, write)) is None:
        return
    total, outward, same_x, skip = readout
    after, dtype, heads = Upstream(graph, total), total.result.dtype, state.shape[1]
    if not (terms := before.operands(update.time_step, "add")):
        return
    x, inward = _varying(before.origin(update.x, dtype), 0, 1, 2), before.origin(update.inward)
    parameters = {
        "log_rate": _varying(before.origin(update.log_rate), 1),
        "step_bias": _varying(before.origin(terms[1]), 1),
        "skip": _varying(after.origin(skip), 1),
    }
    time_step = _as_rows(_varying(before.origin(terms[0], dtype), 0, 1))
    for groups in (count for count in range(1, heads + 1) if heads % count == 0):
        shared = {
            "inward": _by_group(before, _varying(inward, 0, 1, 3), groups, dtype),
            "outward": _by_group(after, outward, groups, dtype),
        }
        if all(shared.values()):
            break
    args = {"x": _as_rows(x), "time_step": time_step, **shared, **parameters}
    given = [ref for ref in args.values() if ref]
    first, last = sorted((write, total), key=lambda node: node.place)
    if (
        len(given) == len(args)
        and x == after.origin(same_x, dtype)
        and len({(ref.dtype, ref.is_dense) for ref in parameters.values() if ref}) == 1
        and graph.writers(state) == [write]
        and graph.is_unchanged(given, first, last)
        and not any(first.place < node.place < last.place for node in graph.readers(state))
    ):
        y = total.result.viewed((state.shape[0], heads * state.shape[2]))
        graph.replace(total, Node.call(state_space_step, y, state=state, **args))
        graph.remove(write)


def find_state_spaces(graph: Graph) -> None:
    for node in graph.forwards(elementwise):
        for state in node.writes:
            if len(state.shape) == 4 and state.dtype == torch.float32 and state.is_dense:
                _replace_state_space(graph, node)
