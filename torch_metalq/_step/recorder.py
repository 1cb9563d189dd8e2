"""Runs a step's code under a dispatch mode, and notes every operator that computes something."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._device.program import tensors_in
from .._nn.weight_view import ReadOnlyWeight
from .._ops.operator import OPERATORS
from .tape import Buffer, Node, Ref, Tape, bind_arguments, refs_in

aten = torch.ops.aten

# The rules know these whole, and some devices have kernels of their own for them.
_KEPT_WHOLE = {
    aten.linear.default,
    aten.rms_norm.default,
    aten.scaled_dot_product_attention.default,
}
_UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
# These read only the shape of the tensor that they are given.
_FILLED_LIKE = {
    *(aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}
# On the CPU these reach a tensor's memory without any operator.
_RAW_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}


class UnrecordableError(Exception):
    """Says why a step has to run eagerly, as a clause: "it reads a tensor on the host"."""


@cache
def _is_composite(op: Any) -> bool:
    key = torch.DispatchKey.CompositeImplicitAutograd
    return op not in _KEPT_WHOLE and bool(op.has_kernel_for_dispatch_key(key))


def _hazard(op: Any, named: dict[str, Any]) -> str | None:
    """Why no replay could stand for this call, unless its arguments are constants."""
    if op is aten.index.Tensor:
        has_mask = any(index.dtype == torch.bool for index in tensors_in(named["indices"]))
        return "a shape in it depends on data (indexing by a mask)" if has_mask else None
    if torch.Tag.dynamic_output_shape in op.tags:
        return f"a shape in it depends on data ({op})"
    if torch.Tag.inplace_view in op.tags:
        return f"it changes a tensor's shape in place ({op})"
    return None


def _blank_result(op: Any, named: dict[str, Any]) -> Tensor:
    """No value can steer a step, so our operators need not run, nor be compiled, to be recorded."""
    call = OPERATORS[op.name().removeprefix("metalq::")](*named.values())
    allocation = call.check()
    result: Tensor = call.arguments[0].new_zeros(allocation.shape, dtype=allocation.dtype)
    return result


class WithoutKernels(TorchDispatchMode):
    """Our operators give zeros, for a pass that is wanted only for its shapes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, ReadOnlyWeight) for kind in types):
            return NotImplemented
        if op.namespace != "metalq":
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        return _blank_result(op, bind_arguments(op, args, kwargs)[0])


class _Recorder(TorchDispatchMode):
    def __init__(self, state: Sequence[Tensor], known: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = known.device
        self.buffers: list[Buffer] = []
        self.nodes: list[Node] = []
        self.host_reads: list[tuple[Node, Any]] = []
        # Kept, in case the model's code catches the error.
        self.refusal: str | None = None
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self.state = [self._add(t, Buffer(t.nbytes, slot=slot)) for slot, t in enumerate(state)]
        # The buffers whose contents the host can work out without waiting for the device.
        self._known = {self.ref(known).buffer}
        self._read: set[int] = set()
        self._unfilled: set[int] = set()

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise UnrecordableError(reason)

    def _add(self, tensor: Tensor, buffer: Buffer) -> Ref:
        self._numbers[tensor.untyped_storage()] = len(self.buffers)
        self.buffers.append(buffer)
        return Ref.of(len(self.buffers) - 1, tensor)

    def _add_temporary(self, tensor: Tensor) -> Ref:
        return self._add(tensor, Buffer(tensor.untyped_storage().nbytes()))

    def _add_constant(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._known.add(self._add(tensor, Buffer(storage.nbytes(), storage, True)).buffer)

    def ref(self, tensor: Tensor) -> Ref:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            self.refuse(f"it computes on a {type(tensor).__name__}, and not on a plain tensor")
        if tensor.is_conj() or tensor.is_neg():
            self.refuse("it computes on a conjugated view")
        storage = tensor.untyped_storage()
        if (number := self._numbers.get(storage)) is not None:
            return Ref.of(number, tensor)
        if tensor.device != self.device:
            self.refuse(f"it uses tensors on both {self.device} and {tensor.device}")
        return self._add(tensor, Buffer(storage.nbytes(), storage))

    def is_constant(self, tensor: Tensor) -> bool:
        return self.buffers[self.ref(tensor).buffer].is_constant

    def _with_refs(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        return [self._with_refs(v) for v in value] if isinstance(value, tuple | list) else value

    def _allow_write(self, op: Any, tensor: Tensor) -> None:
        number = self.ref(tensor).buffer
        buffer = self.buffers[number]
        if buffer.is_constant and buffer.storage is not None:
            # Each replay must start again from its value.
            whole = Ref(number, tensor.dtype, (), (), 0).viewed([buffer.nbytes // tensor.itemsize])
            buffer.storage = whole.on(buffer.storage).clone().untyped_storage()
            copy = whole._replace(buffer=self._add_temporary(tensor).buffer)
            self.nodes.append(Node.call(aten.clone.default, copy, self=whole))
        elif buffer.storage is not None and (
            op.overloadpacket not in _OVERWRITING or number in self._read
        ):
            self.refuse("it keeps state in a tensor of its own, outside the cache")

    def _note_host_read(self, node: Node, value: Any) -> None:
        if any(ref.buffer not in self._known for ref in node.reads):
            self.refuse("it reads a tensor's value on the host")
        node.place = (len(self.nodes), 0)
        self.host_reads.append((node, value))

    def _run_on_constants(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            if tensor.untyped_storage() in self._numbers:
                continue
            if op.overloadpacket in _UNFILLED:
                self._unfilled.add(self._add_temporary(tensor).buffer)
            else:
                self._add_constant(tensor)
        return result

    def _note(self, op: Any, args: Any, kwargs: Any) -> Any:
        named, written_names = bind_arguments(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1):
            self.refuse(f"it draws random numbers ({op})")
        if op.namespace.startswith(("c10d", "_c10d")):
            self.refuse("it communicates with other processes")
        tensors = tensors_in(list(named.values()))
        written = tensors_in([named[name] for name in written_names])
        reads_nothing = op.overloadpacket in _UNFILLED or op.overloadpacket in _FILLED_LIKE
        is_pure = not written and op.namespace == "aten"
        if reads_nothing or (is_pure and all(map(self.is_constant, tensors))):
            return self._run_on_constants(op, args, kwargs)
        if hazard := _hazard(op, named):
            self.refuse(hazard)

        for tensor in written:
            self._allow_write(op, tensor)
        node = Node(op, {name: self._with_refs(value) for name, value in named.items()}, ())
        node.writes = tuple(refs_in([node.args[name] for name in written_names]))
        reads = {ref.buffer for ref in node.reads}
        self._unfilled -= {ref.buffer for ref in node.writes}
        if reads & self._unfilled and any(t.numel() for t in tensors):
            self.refuse("it launches a kernel that PyTorch's dispatcher does not see")

        result = _blank_result(op, named) if op.namespace == "metalq" else op(*args, **kwargs)
        returned = tensors_in(result)
        if torch.Tag.data_dependent_output in op.tags and not returned:
            self._note_host_read(node, result)
            return result
        if any(tensor.device != self.device for tensor in (*returned, *written)):
            self.refuse("it copies a tensor to the host or to another device")
        node.results = tuple(
            None if tensor.untyped_storage() in self._numbers else self._add_temporary(tensor)
            for tensor in returned
        )
        if node.outputs or not returned:
            self.nodes.append(node)
            self._read |= reads
            outputs = {ref.buffer for ref in node.outputs}
            if reads <= self._known and op.namespace == "aten":
                self._known |= outputs
            else:
                self._known -= outputs
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, ReadOnlyWeight) for kind in types):
            # It then decodes itself under this mode, so that each replay decodes it too.
            return NotImplemented
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self._add_constant(args[0])
        # A view needs no note, since each tensor is described afresh where it is used.
        if op.is_view or op is aten.detach_.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.set_.source_Tensor and args[0] is args[1]:
            # A parametrization begins so, as when PEFT adapts a router.
            return args[0]
        return self._note(op, args, kwargs)


class _RawReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RAW_READS and not self._recorder.is_constant(args[0]):
            self._recorder.refuse("it reads a tensor's value on the host")
        return function(*args, **(kwargs or {}))


def record(step: Callable[[], Tensor], state: Sequence[Tensor], known: Tensor) -> Tape:
    """Trace `step`, which may change the tensors of `state` in place, and no others that last.

    Each of those has a storage of its own. `known` is the one whose contents the host knows at
    every step, so the step may branch on it. The state is left with nonsense in it.
    Raises UnrecordableError.
    """
    with torch.inference_mode():
        recorder = _Recorder(state, known)
        try:
            with _RawReads(recorder), recorder:
                output = step()
        finally:
            if recorder.refusal:
                raise UnrecordableError(recorder.refusal)
    found = (recorder.buffers, recorder.nodes, recorder.ref(output))
    return Tape(recorder.device, *found, recorder.state, recorder.host_reads)
