"""Complex numbers, with which some models rotate, become formulas for their two parts."""

import torch

from ..formulas import Expression, fits_the_kernel, formula
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten

_Parts = tuple[Expression, Expression]


def _as_pairs(ref: Ref) -> Ref:
    """As `torch.view_as_real` gives it."""
    strides = (*(2 * stride for stride in ref.strides), 1)
    return Ref(ref.buffer, torch.float32, (*ref.shape, 2), strides, 2 * ref.offset)


def _parts(up: Upstream, ref: Ref, shape: tuple[int, ...]) -> _Parts:
    """From before they were interleaved, if they were, since that is then spared."""
    pairs, dims = _as_pairs(ref.broadcast(shape)), range(len(shape))
    real, imaginary = (pairs.narrow(-1, i, 1).permute(dims) for i in range(2))
    stack = up.node(pairs, aten.stack.default)
    if stack and stack.result.shape[-1] == 2 and stack.args["dim"] == -1:
        whole = stack.result
        spread = (x.unsqueeze(len(x.shape)).broadcast(whole.shape) for x in stack.args["tensors"])
        found = [x.through(whole, real) for x in spread]
        if whole.strides[-1] == 1 and all(found):
            return found[0], found[1]
    return real, imaginary


def _product(up: Upstream, x: Expression, y: Expression, shape: tuple[int, ...]) -> _Parts | None:
    if not isinstance(x, Ref) or x.dtype != torch.complex64:
        return None
    a, b = _parts(up, x, shape)
    if isinstance(y, float | int):
        return ("mul", a, y), ("mul", b, y)
    if not isinstance(y, Ref) or y.dtype != torch.complex64:
        return None
    c, d = _parts(up, y, shape)
    return ("sub", ("mul", a, c), ("mul", b, d)), ("add", ("mul", b, c), ("mul", a, d))


def _polar(graph: Graph, size: Ref, angle: Ref, shape: tuple[int, ...]) -> _Parts:
    # A table of ones would tie the step to its number of tokens.
    factor, angle = graph.sole_value(size) or size.broadcast(shape), angle.broadcast(shape)
    return ("mul", factor, ("cos", angle)), ("mul", factor, ("sin", angle))


def lower_complex_numbers(graph: Graph) -> None:
    for node in graph.forwards(aten.polar.default, aten.mul.Tensor):
        out, (x, y) = node.result, node.args.values()
        # A constant may lie on the host.
        storages = [graph.buffers[ref.buffer].storage for ref in node.reads]
        is_here = all(storage is None or storage.device == graph.device for storage in storages)
        if out.dtype != torch.complex64 or not is_here:
            continue
        if node.op is aten.polar.default:
            parts: _Parts | None = _polar(graph, x, y, out.shape)
        else:
            parts = _product(Upstream(graph, node), x, y, out.shape)
        if parts and all(fits_the_kernel(out._replace(dtype=torch.float32), p) for p in parts):
            places = [graph.temporary(torch.float32, out.shape) for _ in parts]
            for place, part in zip(places, parts, strict=True):
                graph.insert(formula(place, part), node)
            stack = Node.call(aten.stack.default, _as_pairs(out), tensors=places, dim=-1)
            graph.replace(node, stack)
