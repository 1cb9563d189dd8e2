"""A recorded step, lowered once, which can then be bound to any state of the same kind."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._device import Device, device_for
from .._device.program import Call, Instruction
from .._ops.elementwise import elementwise
from .arena import lay_out
from .formulas import as_call, with_formulas
from .graph import Graph
from .guards import Guards
from .rules import apply_rules
from .tape import Node, Ref, Tape, map_refs


class _Workspace:
    """An arena, which serves one caller at a time, and the instructions that need no state."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.arena = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.views: dict[Ref, Tensor] = {}
        self.instructions: dict[Node, Instruction] = {}


class Replay:
    """A step on one state. Each run overwrites `output`, and does not wait for the device."""

    def __init__(
        self, device: Device, instructions: list[Instruction], output: Tensor, workspace: _Workspace
    ) -> None:
        self.run, self.output, self.workspace = device.program(instructions), output, workspace
        self.launches = sum(instruction.launches for instruction in instructions)
        names = {i.call.op.name().partition(".")[0] for i in instructions if not i.is_ours}
        self.leftovers = tuple(sorted(names))


def _as_call(node: Node, tensor: Callable[[Ref], Tensor]) -> Call:
    arguments = map_refs(tuple(node.args.values()), tensor)
    return Call(node.op, arguments, map_refs(node.results, tensor))


def compile_as_recorded(tape: Tape) -> None:
    """The kernels that the same step needs when it runs eagerly, all at once and not in turn."""
    temporaries = (buffer.nbytes for buffer in tape.buffers if buffer.is_temporary)
    # Nothing runs, so the temporaries can all lie in one place.
    anywhere = torch.empty(max(temporaries, default=0), dtype=torch.uint8, device=tape.device)

    def tensor(ref: Ref) -> Tensor:
        storage = tape.buffers[ref.buffer].storage
        return ref.on(anywhere.untyped_storage() if storage is None else storage)

    unlike = {
        repr((node.op, map_refs(list(node.args.values()), lambda ref: ref[1:]))): node
        for node in tape.nodes
        if node.op.namespace == "metalq"
        and all(tape.buffers[ref.buffer].slot is None for ref in node.reads)
    }
    device_for(tape.device).prepare([_as_call(node, tensor) for node in unlike.values()])


class Step:
    def __init__(self, tape: Tape) -> None:
        self.guards = Guards(tape) if tape.host_reads else None
        self._device = device_for(tape.device)
        with torch.inference_mode():
            graph = Graph(with_formulas(tape))
            apply_rules(graph)
        self._nodes = [as_call(n) if n.op is elementwise else n for n in graph.in_order()]
        self._buffers, self._state, self._output = graph.buffers, graph.state, graph.output
        self._layout = lay_out(self._nodes, self._buffers, self._output)
        self._stateful = {
            node
            for node in self._nodes
            if any(self._buffers[ref.buffer].slot is not None for ref in node.reads)
        }
        self._idle: list[_Workspace] = []

    def _tensor(self, workspace: _Workspace, state: Sequence[Tensor], ref: Ref) -> Tensor:
        if (view := workspace.views.get(ref)) is not None:
            return view
        buffer = self._buffers[ref.buffer]
        if buffer.slot is not None:
            tensor, whole = state[buffer.slot], self._state[buffer.slot]
            if ref == whole:
                return tensor
            moved = (int(tensor.storage_offset()) - whole.offset) * tensor.itemsize
            return ref.on(tensor.untyped_storage(), moved)
        if buffer.storage is not None:
            view = ref.on(buffer.storage)
        else:
            view = ref.on(workspace.arena.untyped_storage(), self._layout.offsets[ref.buffer])
        return workspace.views.setdefault(ref, view)

    def bind(self, state: Sequence[Tensor]) -> Replay:
        """Tensors that only our operators read may be of another size than those recorded."""
        device = self._device
        with torch.inference_mode():
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = _Workspace(self._layout.nbytes, device.torch)
            kept = workspace.instructions
            tensor = partial(self._tensor, workspace, state)
            calls = {node: _as_call(node, tensor) for node in self._nodes if node not in kept}
            if not kept:
                device.prepare(list(calls.values()))
            made = {node: device.instruction(call) for node, call in calls.items()}
            kept |= {node: made[node] for node in made.keys() - self._stateful}
            instructions = [made.get(node) or kept[node] for node in self._nodes]
            return Replay(device, instructions, tensor(self._output), workspace)

    def reads(self, tensor: Tensor) -> bool:
        """Whether it uses the memory of this one, which is no part of the state."""
        return any(buffer.storage is tensor.untyped_storage() for buffer in self._buffers)

    def release(self, replay: Replay) -> None:
        """Its arena may serve another. One is kept, since more are needed only by threads."""
        self._idle[:] = [replay.workspace]
