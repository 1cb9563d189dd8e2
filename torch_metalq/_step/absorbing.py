"""A model that caches latents expands them all into keys and values at each step. We need not.

Its attention is recorded as `_expanded_attention`. If the tape then shows that one matrix made the
keys and values from the cache, `_latent_attention` takes that matrix, and the expansion is dropped.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._formats import FORMATS
from .._ops.dense import linear
from .._ops.latent_attention import latent_attention
from .._ops.operator import Operator, define
from .._plan.launch import Allocation
from .graph import Graph
from .tape import Node, Ref, Tape

aten = torch.ops.aten
# The formats whose bytes are those of a float weight.
_FLOAT_FORMATS = {format._dtype: name for name, format in FORMATS.items() if format._dtype}
_PASSED_ON = ("latents", "rotary_keys", "latent_cache", "rotary_cache", "length", "keep", "scale")


@dataclass(eq=False)
class _ExpandedAttention(Operator):
    """Only ever recorded. `keys` and `values` were made from caches that lacked the new tokens."""

    name, writes, is_composite = "_expanded_attention", ("latent_cache", "rotary_cache"), True

    queries: Tensor
    keys: Tensor
    values: Tensor
    latents: Tensor
    rotary_keys: Tensor
    latent_cache: Tensor
    rotary_cache: Tensor
    length: Tensor
    keep: Tensor
    scale: float

    def check(self) -> Allocation:
        batch, heads, tokens, _ = self.queries.shape
        return Allocation((batch, tokens, heads, self.values.shape[3]), self.queries.dtype)


expanded_attention = define(_ExpandedAttention)


def _matrix_of(product: Node, latents: Ref) -> tuple[Ref, str] | None:
    """The packed weight and its format, if the node does nothing but multiply them by that."""
    if product.op not in (linear, aten.linear.default):
        return None
    x, weight, *_ = product.args.values()
    if x != latents or product.args["bias"] or not product.result.is_dense:
        return None
    if product.op is linear:
        return weight, product.args["format"]
    if weight.dtype not in _FLOAT_FORMATS or not weight.is_dense:
        return None
    (rows, width), size = weight.shape, weight.dtype.itemsize
    as_bytes = weight._replace(dtype=torch.uint8, offset=weight.offset * size)
    return as_bytes.viewed((rows, width * size)), _FLOAT_FORMATS[weight.dtype]


def _pieces(graph: Graph, keys: Ref, split: int, at: Node) -> list[Ref | None]:
    """What was copied into the first `split` values of each key, and into the rest."""
    writers = graph.writers(keys)
    if any(w.op is not aten.copy_.default or w.place > at.place for w in writers):
        return []
    copies = {w.args["self"]: w.args["src"].broadcast(w.args["self"].shape) for w in writers}
    places = (keys.narrow(3, 0, split), keys.narrow(3, split, keys.shape[3] - split))
    return [copies.get(place) for place in places] if len(writers) == len(places) else []


def _absorbed(graph: Graph, node: Node) -> Node | None:
    queries, keys, values = (node.args[name] for name in ("queries", "keys", "values"))
    latents, rotary_keys = node.args["latent_cache"], node.args["rotary_cache"]
    product = graph.producer(values, node)
    if product is None or (matrix := _matrix_of(product, latents)) is None:
        return None
    (batch, heads, _, size), (*_, capacity, rotary) = queries.shape, rotary_keys.shape
    split, value_size = size - rotary, values.shape[3]
    if split <= 0 or matrix[0].shape[0] != heads * (split + value_size):
        return None
    both = product.result.viewed((batch, capacity, heads, split + value_size)).permute([0, 2, 1, 3])
    shared = rotary_keys.broadcast((batch, heads, capacity, rotary))
    is_as_said = (
        values == both.narrow(3, split, value_size)
        and _pieces(graph, keys, split, node) == [both.narrow(3, 0, split), shared]
        and queries.strides[3] == 1
    )
    args = {name: node.args[name] for name in _PASSED_ON} | {
        "queries": queries.narrow(3, 0, split),
        "rotary_queries": queries.narrow(3, split, rotary),
        **dict(zip(("packed", "format"), matrix, strict=True)),
    }
    return Node.call(latent_attention, node.result, **args) if is_as_said else None


def with_latents_absorbed(tape: Tape) -> Tape | None:
    """None if some attention was given other keys or values than that would stand for."""
    if not any(node.op is expanded_attention for node in tape.nodes):
        return tape
    graph, nodes = Graph(tape), list(tape.nodes)
    for node in graph.forwards(expanded_attention):
        if (absorbed := _absorbed(graph, node)) is None:
            return None
        nodes[node.place[0]] = absorbed
    return replace(tape, nodes=nodes)
