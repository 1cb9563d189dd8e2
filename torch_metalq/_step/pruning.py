"""The part of a step that changes its state. A prompt needs no more, but for its last token."""

from collections.abc import Sequence

from .._ops.float_attention import float_attention
from .tape import Buffer, Node, Ref


def _changed_by(node: Node) -> list[Ref]:
    """A layer that shares an earlier one's cache brings no keys, and so only reads it."""
    only_reads = node.op is float_attention and node.args["keys"] is None
    return [node.result] if only_reads else node.outputs


def without_output(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> list[Node]:
    """Those that write to anything lasting, or check something, and those that they need."""
    kept, wanted = [], set[int]()
    for node in reversed(nodes):
        changed = [ref.buffer for ref in _changed_by(node)]
        if not changed or any(b in wanted or not buffers[b].is_temporary for b in changed):
            kept.append(node)
            wanted.update(ref.buffer for ref in node.reads)
    return kept[::-1]


def has_idle_layers(nodes: Sequence[Node], buffers: Sequence[Buffer]) -> bool:
    """Whether more than the last layer's attention serves the output alone."""
    left_out = set(nodes).difference(without_output(nodes, buffers))
    attending = (any(buffers[ref.buffer].slot is not None for ref in n.reads) for n in left_out)
    return sum(attending) > 1
