"""A recorded step, lowered once, which can then be bound to any state of the same kind."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._device import Device, device_for
from .._device.program import Call, Instruction, scratch_for
from .._ops.elementwise import elementwise
from .arena import lay_out
from .formulas import as_call, with_formulas
from .graph import Graph
from .guards import Guards
from .pruning import has_idle_layers, without_output
from .rules import apply_rules
from .tape import Buffer, Node, Ref, Tape, map_refs

# The numbers of tokens for which a step stays ready.
MOST_SIZES = 12


class Lowered(NamedTuple):
    """What the rules make of a tape."""

    nodes: list[Node]
    buffers: list[Buffer]
    state: list[Ref]
    output: Ref
    # So many of the last nodes run apart from the others. See commits.py.
    commit_nodes: int = 0
    # Whether tokens beyond those that were loaded leave no trace in recurrent state.
    takes_padding: bool = False


def lowered(tape: Tape) -> Lowered:
    with torch.inference_mode():
        graph = Graph(with_formulas(tape))
        apply_rules(graph)
    return Lowered(graph.in_order(), graph.buffers, graph.state, graph.output)


class _Sized:
    """A step for one number of tokens in one arena, with the instructions that need no state."""

    def __init__(self, step: Lowered) -> None:
        self.nodes = [as_call(node) if node.op is elementwise else node for node in step.nodes]
        self.output, self.layout = step.output, lay_out(self.nodes, step.buffers, step.output)
        self.stateful = {
            node
            for node in self.nodes
            if any(step.buffers[ref.buffer].slot is not None for ref in node.reads)
        }
        self.views: dict[Ref, Tensor] = {}
        self.instructions: dict[Node, Instruction] = {}


class Workspace:
    """An arena and the kernels' scratch, which serve one caller at a time, at every size."""

    def __init__(self, device: torch.device) -> None:
        self.arena = torch.empty(0, dtype=torch.uint8, device=device)
        self.scratch: Tensor | None = None
        self.weights: dict[Ref, Tensor] = {}
        self.sizes: dict[int, _Sized] = {}

    @property
    def nbytes(self) -> int:
        return len(self.arena) + (0 if self.scratch is None else len(self.scratch))

    def sized(self, tokens: int, make: Callable[[int], Lowered]) -> _Sized:
        sized = self.sizes.pop(tokens, None) or _Sized(make(tokens))
        if sized.layout.nbytes > len(self.arena):
            self.sizes.clear()
            self.arena = self.arena.new_empty(sized.layout.nbytes)
        self.sizes[tokens] = sized
        if len(self.sizes) > MOST_SIZES:
            del self.sizes[next(iter(self.sizes))]
        return sized


class Replay:
    """A step on one state. Each run overwrites `output`, and does not wait for the device."""

    def __init__(
        self,
        device: Device,
        instructions: list[Instruction],
        commit_nodes: int,
        output: Tensor,
        workspace: Workspace,
    ) -> None:
        workspace.scratch = scratch = scratch_for(instructions, workspace.scratch)
        first = len(instructions) - commit_nodes
        self.run = device.program(instructions[:first], scratch)
        self.commit = device.program(instructions[first:], scratch) if commit_nodes else None
        self.output, self.workspace = output, workspace
        self.launches = sum(instruction.launches for instruction in instructions)
        names = {i.call.op.name().partition(".")[0] for i in instructions if not i.is_ours}
        self.leftovers = tuple(sorted(names))


def _as_call(node: Node, tensor: Callable[[Ref], Tensor], apart: int = 1) -> Call:
    arguments = map_refs(tuple(node.args.values()), tensor)
    return Call(node.op, arguments, map_refs(node.results, tensor), apart)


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
    guards: Guards | None = None
    most_tokens = 1
    _apart = 1

    def __init__(self, tape: Tape, apart: int = 1) -> None:
        """`apart` is as in `Call`."""
        self._apart = apart
        self.guards = Guards(tape) if tape.host_reads else None
        self._adopt(lowered(tape), tape.device)

    def _adopt(self, step: Lowered, device: torch.device) -> None:
        self._lowered, self._device = step, device_for(device)
        self._idle: list[Workspace] = []

    def _lowered_for(self, tokens: int) -> Lowered:
        if tokens != 1:
            raise ValueError(f"this step takes one token, not {tokens}")
        return self._lowered

    def _tensor(
        self, workspace: Workspace, sized: _Sized, state: Sequence[Tensor], ref: Ref
    ) -> Tensor:
        buffer = self._lowered.buffers[ref.buffer]
        if buffer.slot is not None:
            tensor, whole = state[buffer.slot], self._lowered.state[buffer.slot]
            if ref == whole:
                return tensor
            moved = (int(tensor.storage_offset()) - whole.offset) * tensor.itemsize
            return ref.on(tensor.untyped_storage(), moved)
        views = sized.views if buffer.storage is None else workspace.weights
        if (view := views.get(ref)) is not None:
            return view
        if buffer.storage is not None:
            view = ref.on(buffer.storage)
        else:
            view = ref.on(workspace.arena.untyped_storage(), sized.layout.offsets[ref.buffer])
        return views.setdefault(ref, view)

    def _take_workspace(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self._device.torch)

    def bind(
        self,
        state: Sequence[Tensor],
        tokens: int = 1,
        workspace: Workspace | None = None,
        fills_output: bool = True,
    ) -> Replay:
        """Tensors that only our operators read may be of another size than those recorded.

        Replays that never run at once may share the `workspace` of the first.
        """
        device = self._device
        with torch.inference_mode():
            workspace = workspace or self._take_workspace()
            sized = workspace.sized(tokens, self._lowered_for)
            nodes = sized.nodes
            if not fills_output:
                nodes = without_output(nodes, self._lowered.buffers)
            kept, tensor = sized.instructions, partial(self._tensor, workspace, sized, state)
            calls = {x: _as_call(x, tensor, self._apart) for x in nodes if x not in kept}
            if not kept:
                device.prepare(list(calls.values()))
            made = {node: device.instruction(call) for node, call in calls.items()}
            kept |= {node: made[node] for node in made.keys() - sized.stateful}
            instructions = [made.get(node) or kept[node] for node in nodes]
            commit_nodes = self._lowered.commit_nodes
            return Replay(device, instructions, commit_nodes, tensor(sized.output), workspace)

    @cached_property
    def has_idle_layers(self) -> bool:
        """Whether a replay that fills no output is much the shorter."""
        return has_idle_layers(self._lowered.nodes, self._lowered.buffers)

    @property
    def takes_padding(self) -> bool:
        return self._lowered.takes_padding

    @property
    def idle_bytes(self) -> int:
        return sum(workspace.nbytes for workspace in self._idle)

    def reads(self, tensor: Tensor) -> bool:
        """Whether it uses the memory of this one, which is no part of the state."""
        return any(buffer.storage is tensor.untyped_storage() for buffer in self._lowered.buffers)

    def release(self, workspace: Workspace) -> None:
        """It may serve another caller. One is kept, since more are needed only by threads."""
        self._idle[:] = [workspace]
