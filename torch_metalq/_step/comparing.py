"""Whether two tapes would replay alike, which shows that nothing that changes was baked in."""

from typing import Any

import torch

from .graph import Graph
from .tape import Buffer, Node, Ref, Tape


def contents(constant: Buffer) -> bytes:
    assert constant.storage is not None
    whole = Ref(0, torch.uint8, (), (), 0).viewed([constant.nbytes]).on(constant.storage)
    return whole.cpu().numpy().tobytes()


def _described(tape: Tape) -> list[tuple[Any, dict[str, Any], Any]]:
    """Its needed nodes, in terms that do not depend on the recording."""
    numbers: dict[int, int] = {}

    def described(ref: Ref, node: Node) -> Any:
        buffer = tape.buffers[ref.buffer]
        if buffer.slot is not None:
            # Our operators take a cache of any size.
            is_resizable = node.op.namespace == "metalq" and ref == tape.state[buffer.slot]
            return ("state", buffer.slot) if is_resizable else ref
        if buffer.storage is None:
            return ref._replace(buffer=numbers.setdefault(ref.buffer, -1 - len(numbers)))
        if not buffer.is_constant:
            return buffer.storage, *ref[1:]
        return contents(buffer), *ref[1:]

    nodes = (node.mapped(lambda r, n=node: described(r, n)) for node in Graph(tape).in_order())  # type: ignore[misc]
    return [(node.op, node.args, node.results) for node in nodes]


def first_difference(first: Tape, second: Tape) -> str | None:
    """The name of the operator at which they part, or None if they do not."""
    if [value for _, value in first.host_reads] != [value for _, value in second.host_reads]:
        return "a value that it reads on the host"
    ones, others = _described(first), _described(second)
    for one, other in zip(ones, others, strict=False):
        if one != other:
            return str(one[0])
    return None if len(ones) == len(others) else "the last operator"
