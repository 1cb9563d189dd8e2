"""Puts off a step's writes to recurrent state until it is known how many of its tokens count.

The step itself only reads that state. Its commit then repeats the few calls that would have
written, on the same inputs, so no state is ever copied.
"""

from collections.abc import Collection
from dataclasses import replace

from .._ops.gated_delta import gated_delta
from .._ops.short_conv import short_conv
from .recorder import UnrecordableError
from .step import Lowered
from .tape import Buffer, Node, Ref

_COUNTING = (short_conv, gated_delta)


def _writes(step: Lowered, node: Node, slots: Collection[int]) -> bool:
    return any(step.buffers[ref.buffer].slot in slots for ref in node.writes)


def with_count(step: Lowered, recurrent: Collection[int], counts: int) -> Lowered:
    """For a count that is known beforehand, and is the third of `counts`. It needs no commit."""
    writers = {node for node in step.nodes if _writes(step, node, recurrent)}
    if any(node.op not in _COUNTING for node in writers):
        return step
    count = {"count": step.state[counts].narrow(0, 2, 1)}
    nodes = [replace(n, args=n.args | count) if n in writers else n for n in step.nodes]
    return step._replace(nodes=nodes, takes_padding=True)


def with_commit(step: Lowered, recurrent: Collection[int], counts: int) -> Lowered:
    """Both are slots of the state. That of `counts` holds a zero, and then the commit's count."""
    none, kept = (step.state[counts].narrow(0, place, 1) for place in (0, 1))
    buffers, nodes, commit = list(step.buffers), [], []
    for node in step.nodes:
        if not _writes(step, node, recurrent):
            nodes.append(node)
            continue
        if node.op not in _COUNTING:
            raise UnrecordableError("its kind of recurrent layer cannot take tokens back")
        nodes.append(Node(node.op, node.args | {"count": none}, node.results, node.writes))
        buffers.append(Buffer(buffers[node.result.buffer].nbytes))
        unused: Ref = node.result._replace(buffer=len(buffers) - 1)
        commit.append(Node(node.op, node.args | {"count": kept}, (unused,), node.writes))
    return step._replace(nodes=nodes + commit, buffers=buffers, commit_nodes=len(commit))
