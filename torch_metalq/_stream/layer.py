"""The streamed layer, which runs its experts wave by wave and gives the resident layer's bits."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import count
from types import GeneratorType
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._device import device_for
from .._nn import QuantMoE
from .._nn.packed_module import change_class
from .._ops.experts import check_routing_weights
from .._ops.routing import chunk_tokens
from .._ops.waves import grouped_wave, moe_combine, moe_wave
from .arena import ExpertStore, Wave

# A compiled graph can name a layer only by a number.
_by_handle: WeakValueDictionary[int, "StreamedMoE"] = WeakValueDictionary()
_handles = count()

Waves = Callable[[Tensor], Iterator[Wave]]


def run_in_waves(layer: QuantMoE, x: Tensor, ids: Tensor, weights: Tensor, waves: Waves) -> Tensor:
    """What the layer gives when it is resident. Of its packed parameters only shapes are read.

    `waves` is called with each chunk's ids, and must put every expert that they name in exactly one
    wave; a token whose expert is in none gets NaN. All of a wave's work is enqueued before the next
    is asked for.
    """
    if torch.compiler.is_compiling():
        eager: Callable[..., Tensor] = torch.compiler.disable(run_in_waves)
        return eager(layer, x, ids, weights, waves)
    if x.dim() > 2 and ids.shape[:-1] == x.shape[:-1]:
        x_rows, ids, weights = (t.flatten(0, -2) for t in (x, ids, weights))
        return run_in_waves(layer, x_rows, ids, weights, waves).view(x.shape)
    if ids.dim() != 2 or x.shape != (ids.shape[0], layer._packed("down_proj").shape[1]):
        raise ValueError(
            f"x must have shape [tokens, {layer._packed('down_proj').shape[1]}] and expert_ids "
            f"[tokens, k], got {list(x.shape)} and {list(ids.shape)}"
        )
    check_routing_weights(weights, ids)
    if torch.is_grad_enabled():
        inputs = [t for t in (x, weights, *layer.parameters()) if t.requires_grad]
        if inputs:
            y: Tensor = _WithoutGradient.apply(  # type: ignore[no-untyped-call]
                lambda: run_in_waves(layer, x, ids, weights, waves), *inputs
            )
            return y
    if ids.numel() == 0:
        return x.new_zeros(x.shape)
    if layer._runs_own_gate():
        return layer._unfused_in_chunks(
            x, ids, weights, lambda x, ids: _own_gate(layer, x, ids, waves)
        )
    return _fused_in_chunks(layer, x, ids, weights, waves)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and refuses the backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "experts that are streamed have no gradient; to train, load the model without "
            "expert_budget"
        )


def _for_each(waves: Iterator[Wave], experts: int, run: Callable[[Wave], object]) -> None:
    try:
        for wave in waves:
            if wave.slots.shape != (experts,):
                raise ValueError(
                    f"the slot table must have shape [{experts}], got {list(wave.slots.shape)}"
                )
            run(wave)
    finally:
        # After an error its clean-up must not wait until the traceback is dropped.
        if isinstance(waves, GeneratorType):
            waves.close()


def _fused_in_chunks(
    layer: QuantMoE, x: Tensor, ids: Tensor, weights: Tensor, waves: Waves
) -> Tensor:
    formats, dtype = layer._formats, device_for(x.device).backend.entry_dtype(x.dtype)
    experts, hidden, _ = layer._packed("down_proj").shape
    tokens, top_k = ids.shape

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        results = x.new_full((*ids.shape, hidden), torch.nan, dtype=dtype)
        _for_each(
            *(waves(ids), experts),
            lambda wave: moe_wave(
                *(results, x, ids, wave.slots),
                *(wave.weights["gate_up_proj"], formats["gate_up_proj"]),
                *(wave.weights["down_proj"], formats["down_proj"]),
                *(layer._fused_activation, tokens),
            ),
        )
        y: Tensor = moe_combine(results, ids, weights, experts, x.dtype)
        return y

    inner = layer._packed("gate_up_proj").shape[1] // 2
    step = chunk_tokens(tokens, top_k, (inner + hidden) * dtype.itemsize)
    if step == tokens:
        return run(x, ids, weights)
    chunks = zip(x.split(step), ids.split(step), weights.split(step), strict=True)
    return torch.cat([run(*chunk) for chunk in chunks])


def _own_gate(layer: QuantMoE, x: Tensor, ids: Tensor, waves: Waves) -> Tensor:
    """A row for each entry."""
    experts, hidden, _ = layer._packed("down_proj").shape
    first = layer._first_name
    before_gate = x.new_zeros(*ids.shape, layer._packed(first).shape[1])
    results = x.new_full((*ids.shape, hidden), torch.nan)
    results.masked_fill_(((ids < 0) | (ids >= experts))[..., None], 0)

    def project(name: str, out: Tensor, x: Tensor, wave: Wave) -> None:
        weight = (wave.weights[name], layer._formats[name], layer._bias(name, x.dtype))
        grouped_wave(out, x, ids, wave.slots, *weight)

    def run(wave: Wave) -> None:
        project(first, before_gate, x, wave)
        # On every row: a vectorised function's bits may depend on where in a tensor a value is.
        project("down_proj", results, layer._activated(before_gate), wave)

    _for_each(waves(ids), experts, run)
    return results.flatten(0, 1)


def _refusal(action: str) -> str:
    return (
        f"{action} needs all the experts, but this model streams them from its file. "
        "Load it without an expert budget for that."
    )


class StreamedMoE(QuantMoE):
    """Its packed matrices are not among its parameters: only their shapes are here."""

    _store: ExpertStore
    _index: int
    _handle: int
    _outlines: dict[str, nn.Parameter]

    def _enrol(self) -> None:
        self._handle = next(_handles)
        _by_handle[self._handle] = self

    def _packed(self, name: str) -> nn.Parameter:
        return self._outlines[name]

    def _route(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor
        if not torch.is_grad_enabled():
            y = torch.ops.metalq_private.streamed_moe(x, ids, weights, self._handle)
        elif torch.compiler.is_compiling():
            y = torch.compiler.disable(StreamedMoE._stream)(self, x, ids, weights)
        else:
            y = self._stream(x, ids, weights)
        return y

    def _stream(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        store = self._store
        with store.lock:
            waves = partial(store.arena_on(x.device).waves, self._index)
            if not x.is_cpu:
                return run_in_waves(self, x, ids, weights, waves)
            store.heap.before(scratch_bytes := x.nbytes * store.top_k)
            y = run_in_waves(self, x, ids, weights, waves)
            store.heap.after(scratch_bytes)
            return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, streamed"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(0, dtype=self._dtype, device=self._store.device))
        nn.Module._apply(self, fn, recurse)
        self._dtype = moved.dtype
        with self._store.lock:
            self._store.move_to(moved.device)
        return self

    def _misfit(self, name: str, value: Any) -> str:
        return _refusal(f"replacing {name}")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> NoReturn:
        raise RuntimeError(_refusal("saving, or any other use of state_dict(),"))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(_refusal("pickling"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._enrol()
        return twin


@cache
def _streamed_class(resident: type) -> type:
    return type(f"Streamed{resident.__name__.removeprefix('Quant')}", (StreamedMoE, resident), {})


def make_streamed(modules: Iterable[nn.Module], store: ExpertStore) -> None:
    """The modules are in the order of the store's layers."""
    for index, module in enumerate(modules):
        resident: type = type(module)
        change_class(module, _streamed_class(resident))
        assert isinstance(module, StreamedMoE)
        module._store, module._index = store, index
        module._outlines = {name: module._parameters.pop(name) for name in module._formats}  # type: ignore[misc]
        module._enrol()


def find_store(model: nn.Module) -> ExpertStore | None:
    return next((m._store for m in model.modules() if isinstance(m, StreamedMoE)), None)


def refuse_if_streamed(model: nn.Module, action: str) -> None:
    if find_store(model) is not None:
        raise RuntimeError(_refusal(action))


def _streamed_moe(x: Tensor, ids: Tensor, weights: Tensor, handle: int) -> Tensor:
    return _by_handle[handle]._stream(x, ids, weights).contiguous()


# As an operator, the host's part stays out of the sight of the compiler and of the recorder.
_library = torch.library.Library("metalq_private", "FRAGMENT")
_library.define(
    "streamed_moe(Tensor x, Tensor ids, Tensor weights, int handle) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("streamed_moe", _streamed_moe, "CompositeExplicitAutograd")
_library.impl("streamed_moe", lambda x, *_: x.new_empty(x.shape), "Meta")
