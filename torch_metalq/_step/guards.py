"""A step that branched on its position, as LongRoPE's does, holds only while that branch would."""

from collections.abc import Sequence

import torch

from .tape import Node, Tape

_CPU = torch.device("cpu")


class Guards:
    """Repeats on the host whatever led to the values that the step read there."""

    def __init__(self, tape: Tape) -> None:
        self.values = [value for _, value in tape.host_reads]
        reads = [node for node, _ in tape.host_reads]
        needed = {ref.buffer for node in reads for ref in node.reads}
        nodes: list[Node] = []
        for index, node in reversed(list(enumerate(tape.nodes))):
            # The step's last act is to advance the position, which no guard should see.
            is_earlier = any(index < read.place[0] for read in reads)
            if is_earlier and any(ref.buffer in needed for ref in node.outputs):
                nodes.append(Node(node.op, node.args, node.results, node.writes, (index, 1)))
                needed |= {ref.buffer for ref in (*node.reads, *node.outputs)}
        self._nodes = sorted([*nodes, *reads], key=lambda node: node.place)
        self._buffers = {number: tape.buffers[number] for number in needed}
        self._constants = {
            number: buffer.storage.cpu()
            for number, buffer in self._buffers.items()
            if buffer.storage is not None
        }

    def hold(self, known: Sequence[int]) -> bool:
        """`known` is what the tensor of that name in `record` would now contain."""
        storages = dict(self._constants)
        for number, buffer in self._buffers.items():
            if buffer.slot is not None:
                storages[number] = torch.tensor(known, device=_CPU).untyped_storage()
            elif buffer.is_temporary:
                storages[number] = torch.UntypedStorage(buffer.nbytes, device=_CPU)
        found = []
        for node in self._nodes:
            call = node.mapped(lambda ref: ref.on(storages[ref.buffer]))
            args = call.args | ({"device": _CPU} if "device" in call.args else {})
            result = node.op(**args)
            if not node.outputs:
                found.append(result)
            returned = result if isinstance(result, tuple | list) else [result]
            for place, value in zip(call.results, returned, strict=False):
                if isinstance(place, torch.Tensor):
                    place.copy_(value)
        return found == self.values
