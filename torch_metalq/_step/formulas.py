"""Pointwise operators as formulas, which one launch of the elementwise kernel computes.

An expression is a view, a number, or a tuple of one of the kernel's words and its operands. Every
view in it has the shape of the result, with one more dimension last if there is a reduction.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from .._base.text import dtype_name
from .._ops.elementwise import MOST_DIMENSIONS, elementwise
from .._ops.expression import CASTS, DTYPES, MOST_INPUTS, MOST_WORDS
from .tape import Buffer, Node, Ref, Tape, map_refs, refs_in

Expression = Any

# ("take", index, the table's first row, its rows, their stride)
TAKE = "take"

_UNARY = {
    **{name: name for name in ("neg", "abs", "exp", "log", "log1p", "sqrt", "rsqrt", "sin", "cos")},
    **{name: name for name in ("tanh", "sigmoid", "silu")},
    "logical_not": "not",
}
_BINARY = {
    **{name: name for name in ("mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **{"minimum": "min", "maximum": "max", "logical_and": "and", "logical_or": "or"},
}
_ON_BOOLS = {"bitwise_not": "not", "bitwise_and": "and", "bitwise_or": "or"}
_KEEPING_KIND = {"neg", "abs", "add", "sub", "mul", "min", "max"}
_LOGICAL = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"}


def formula(out: Ref, expression: Expression, reduction: str = "", is_new: bool = True) -> Node:
    """`is_new` says that `out` is the whole of a buffer that nothing has written yet."""
    args = {"expression": expression, "reduction": reduction}
    return Node(elementwise, args, (out,)) if is_new else Node(elementwise, args, (), (out,))


def cast(expression: Expression, dtype: torch.dtype) -> Expression:
    return dtype_name(dtype), expression


def is_operation(expression: Expression) -> bool:
    return type(expression) is tuple


def _is_float(expression: Expression) -> bool:
    if not is_operation(expression):
        is_view = isinstance(expression, Ref)
        return expression.dtype.is_floating_point if is_view else isinstance(expression, float)
    word, *operands = expression
    if word in CASTS:
        return CASTS[word].is_floating_point
    if word in _KEEPING_KIND or word == "where":
        return any(map(_is_float, operands[word == "where" :]))
    return word not in _LOGICAL


def as_stored(expression: Expression, dtype: torch.dtype) -> Expression:
    """With the rounding that a trip through memory would give it."""
    word = expression[0] if is_operation(expression) else None
    if word in CASTS and CASTS[word] == dtype:
        return expression
    widest = torch.float32 if _is_float(expression) else torch.int64
    is_exact = dtype == widest or (dtype == torch.bool and word in _LOGICAL)
    return expression if is_exact else cast(expression, dtype)


def _words(expression: Expression, inputs: dict[Ref, int]) -> Iterator[str]:
    if isinstance(expression, Ref):
        yield f"x{inputs.setdefault(expression, len(inputs))}"
    elif not is_operation(expression):
        yield repr(expression)
    elif expression[0] == TAKE:
        _, index, first, rows, stride = expression
        table = first._replace(shape=(rows, *first.shape), strides=(stride, *first.strides))
        yield from _words(index, inputs)
        yield f"take{inputs.setdefault(table, len(inputs))}"
    else:
        for operand in expression[1:]:
            yield from _words(operand, inputs)
        yield expression[0]


def fits_the_kernel(out: Ref, expression: Expression) -> bool:
    inputs: dict[Ref, int] = {}
    return (
        len(list(_words(expression, inputs))) <= MOST_WORDS
        and len(inputs) <= MOST_INPUTS
        and all(ref.dtype in DTYPES for ref in (out, *inputs))
        and sum(size > 1 for size in out.shape) <= MOST_DIMENSIONS
        and 0 < out.numel < 2**31
    )


def as_call(node: Node) -> Node:
    """A formula's node, with the operator's own arguments."""
    (out,), reduction = node.outputs, node.args["reduction"]
    dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    read = [*dims, len(out.shape)] if reduction else dims
    inputs: dict[Ref, int] = {}
    text = " ".join(_words(map_refs(node.args["expression"], lambda r: r.permute(read)), inputs))
    named = {f"x{index}": ref for ref, index in inputs.items()}
    return Node.call(
        elementwise, None, out=out.permute(dims), expression=text, reduction=reduction, **named
    )


def _scaled(value: Expression, factor: float) -> Expression:
    return value if factor == 1 else ("mul", value, factor)


def _power(base: Expression, exponent: Expression, dtype: torch.dtype) -> Expression | None:
    if exponent == 2:
        return "mul", base, base
    if not dtype.is_floating_point:
        return None
    return ("rsqrt", base) if exponent == -0.5 else ("pow", base, exponent)


def _clamped(value: Expression, least: Expression | None, most: Expression | None) -> Expression:
    value = value if least is None else ("max", value, least)
    return value if most is None else ("min", value, most)


def _expression(name: str, a: dict[str, Any], dtype: torch.dtype) -> Expression | None:
    """Of ATen's operator of that name, in place or not. `dtype` is its result's."""
    x, other = a.get("self"), a.get("other")
    if name in _UNARY:
        return _UNARY[name], x
    if name in _BINARY:
        return _BINARY[name], x, other
    if name in _ON_BOOLS and dtype == torch.bool:
        return _ON_BOOLS[name], *a.values()
    match name:
        case "_to_copy" | "clone":
            return cast(x, dtype)
        case "copy" | "fill" | "zero":
            return cast(a.get("src", a.get("value", 0)), dtype)
        case "add" | "sub":
            return name, x, _scaled(other, a["alpha"])
        case "rsub":
            return "sub", other, _scaled(x, a["alpha"])
        case "div" if a.get("rounding_mode") is None:
            return "div", x, other
        case "floor" if dtype.is_floating_point:
            return "floor", x
        case "reciprocal":
            return "div", 1.0, x
        case "pow":
            return _power(x, a["exponent"], dtype)
        case "relu":
            return "max", x, 0
        case "clamp" | "clamp_min" | "clamp_max":
            return _clamped(x, a.get("min"), a.get("max"))
        case "gelu":
            return "gelu" if a["approximate"] == "none" else "gelu_tanh", x
        case "softplus" if (a["beta"], a["threshold"]) == (1, 20):
            return "softplus", x
        case "where":
            return "where", a["condition"], x, other
        case "masked_fill":
            return "where", a["mask"], a["value"], x
        case "bmm" | "mm" if a["inner"] == 1:
            return "mul", x, a["mat2"]
    return None


def _looked_up(table: Ref, ids: Ref, out: Ref) -> Expression:
    index = ids.unsqueeze(len(ids.shape)).broadcast(out.shape)
    return TAKE, index, table.permute([1]).broadcast(out.shape), table.shape[0], table.strides[0]


def _translated(node: Node, tape: Tape) -> Node | None:
    buffers = tape.buffers
    if node.op.namespace != "aten" or len(node.outputs) != 1 or "out" in node.args:
        return None
    (out,), name = node.outputs, node.op.overloadpacket.__name__.removesuffix("_")

    def operand(value: Any) -> Any:
        if isinstance(value, Ref):
            buffer = buffers[value.buffer]
            if not buffer.is_constant or buffer.storage is None or value.numel != 1:
                return value.broadcast(out.shape)
            value = value.on(buffer.storage).item()
        return int(value) if isinstance(value, bool) else value

    if out.dtype not in DTYPES or any(isinstance(v, complex) for v in node.args.values()):
        return None
    if name == "embedding" and buffers[node.args["weight"].buffer].storage is not None:
        expression = _looked_up(node.args["weight"], node.args["indices"], out)
    else:
        args = {key: operand(value) for key, value in node.args.items()}
        if name in ("bmm", "mm"):
            args["inner"] = node.args["self"].shape[-1]
        expression = _expression(name, args, out.dtype)
    if expression is None or not fits_the_kernel(out, expression):
        return None
    # A constant may lie on the host.
    storages = (buffers[ref.buffer].storage for ref in refs_in(expression))
    if any(storage is not None and storage.device != tape.device for storage in storages):
        return None
    return formula(out, expression, is_new=not node.writes)


def with_formulas(tape: Tape) -> Tape:
    """A formula that overwrites the whole of a temporary gets a new one, so rules can follow it."""
    made = replace(tape, buffers=list(tape.buffers), nodes=[])
    newest: dict[int, int] = {}

    def current(ref: Ref) -> Ref:
        return ref._replace(buffer=newest[ref.buffer]) if ref.buffer in newest else ref

    for recorded in tape.nodes:
        # M-RoPE may assign to an empty slice.
        if recorded.op is torch.ops.aten.copy_.default and not recorded.writes[0].numel:
            continue
        is_renamed = newest and any(ref.buffer in newest for ref in recorded.reads)
        node = recorded.mapped(current) if is_renamed else recorded
        node = _translated(node, made) or node
        if node.op is elementwise and node.writes:
            (out,), number = node.writes, recorded.writes[0].buffer
            buffer = made.buffers[number]
            if buffer.is_temporary and out.numel * out.dtype.itemsize == buffer.nbytes:
                newest[number] = len(made.buffers)
                made.buffers.append(Buffer(buffer.nbytes))
                node = formula(out._replace(buffer=newest[number]), node.args["expression"])
        made.nodes.append(node)
    made.output = current(tape.output)
    return made
