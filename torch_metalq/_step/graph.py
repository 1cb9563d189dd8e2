"""A tape as dataflow, which the rules edit. A node that nothing needs disappears by itself."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch

from .tape import Buffer, Node, Ref, Tape


class Graph:
    def __init__(self, tape: Tape) -> None:
        self.device, self.buffers, self.state = tape.device, list(tape.buffers), tape.state
        # Each node, with the buffers that it reads.
        self._nodes: dict[Node, set[int]] = {}
        self._readers: defaultdict[int, list[Node]] = defaultdict(list)
        self._writers: defaultdict[int, list[Node]] = defaultdict(list)
        self._insertions = count()
        # The caller, as the output's reader.
        self._end = Node(None, {"output": tape.output}, (), place=(len(tape.nodes), math.inf))
        self._link(self._end)
        for index, node in reversed(list(enumerate(tape.nodes))):
            if self._is_needed(node):
                self._link(Node(node.op, node.args, node.results, node.writes, (index, math.inf)))

    @property
    def output(self) -> Ref:
        output: Ref = self._end.args["output"]
        return output

    def in_order(self) -> list[Node]:
        return sorted(self._nodes, key=lambda node: node.place)[:-1]

    def forwards(self, *ops: Any) -> Iterator[Node]:
        """The nodes of these operators, but for those that an edit removes before their turn."""
        return (node for node in self._sorted(ops) if node in self._nodes)

    def backwards(self, *ops: Any) -> Iterator[Node]:
        return (node for node in reversed(self._sorted(ops)) if node in self._nodes)

    def _sorted(self, ops: tuple[Any, ...]) -> list[Node]:
        wanted = set(map(id, ops))
        return sorted((n for n in self._nodes if id(n.op) in wanted), key=lambda node: node.place)

    def readers(self, ref: Ref) -> list[Node]:
        return self._readers[ref.buffer]

    def writers(self, ref: Ref) -> list[Node]:
        return self._writers[ref.buffer]

    def is_unchanged(self, refs: Sequence[Ref], first: Node, last: Node) -> bool:
        """Whether nothing writes to their buffers between those two nodes."""
        writers = (writer for ref in refs for writer in self._writers[ref.buffer])
        return not any(first.place < writer.place < last.place for writer in writers)

    def producer(self, ref: Ref, at: Node) -> Node | None:
        """The one node that fills this buffer, if it would give the same result at `at`."""
        writers = self._writers[ref.buffer]
        if len(writers) != 1 or any(own.buffer == ref.buffer for own in writers[0].writes):
            return None
        node = writers[0]
        changing = (w for buffer in self._nodes[node] for w in self._writers[buffer])
        return None if any(node.place < w.place < at.place for w in changing) else node

    def temporary(self, dtype: torch.dtype, shape: Sequence[int]) -> Ref:
        self.buffers.append(Buffer(math.prod(shape) * dtype.itemsize))
        return Ref(len(self.buffers) - 1, dtype, (), (), 0).viewed(shape)

    def constant(self, tensor: torch.Tensor) -> Ref:
        self.buffers.append(Buffer(tensor.nbytes, tensor.untyped_storage(), is_constant=True))
        return Ref.of(len(self.buffers) - 1, tensor)

    def sole_value(self, ref: Ref) -> float | None:
        """That of every element, if it is a constant which has only one."""
        buffer = self.buffers[ref.buffer]
        if not buffer.is_constant or buffer.storage is None:
            return None
        values = ref.on(buffer.storage).cpu().unique()
        return float(values) if len(values) == 1 else None

    def insert(self, node: Node, before: Node) -> None:
        node.place = (before.place[0], next(self._insertions))
        self._link(node)

    def replace(self, old: Node, new: Node) -> None:
        new.place = old.place
        self._link(new)
        self.remove(old)

    def remove(self, node: Node) -> None:
        """With whatever only it needed."""
        doomed = [node]
        while doomed:
            if (node := doomed.pop()) in self._nodes:
                reads = self._unlink(node)
                doomed += [w for b in reads for w in self._writers[b] if not self._is_needed(w)]

    def can_redirect(self, whole: Ref, to: Ref) -> bool:
        refs = (ref for node in self.readers(whole) for ref in node.reads)
        views = [ref for ref in refs if ref.buffer == whole.buffer]
        return len(self.writers(whole)) == 1 and all(to.through(whole, view) for view in views)

    def redirect(self, whole: Ref, to: Ref) -> None:
        """Make the readers of a node's result read `to`, which has its shape; drop the node."""

        def moved(ref: Ref) -> Ref | None:
            return to.through(whole, ref) if ref.buffer == whole.buffer else ref

        for node in list(self.readers(whole)):
            self._unlink(node)
            node.args = node.mapped(moved).args
            self._link(node)
        self.remove(self.writers(whole)[0])

    def _is_needed(self, node: Node) -> bool:
        """One with no outputs is a check, such as an assertion."""
        return not node.outputs or any(
            not self.buffers[ref.buffer].is_temporary
            or any(reader is not node for reader in self._readers[ref.buffer])
            for ref in node.outputs
        )

    def _link(self, node: Node) -> None:
        self._nodes[node] = {ref.buffer for ref in node.reads}
        for buffer in self._nodes[node]:
            self._readers[buffer].append(node)
        for buffer in {ref.buffer for ref in node.outputs}:
            self._writers[buffer].append(node)

    def _unlink(self, node: Node) -> set[int]:
        reads = self._nodes.pop(node)
        for buffer in reads:
            self._readers[buffer].remove(node)
        for buffer in {ref.buffer for ref in node.outputs}:
            self._writers[buffer].remove(node)
        return reads
