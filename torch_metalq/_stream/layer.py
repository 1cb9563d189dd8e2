"""Experts whose weights stay in their file until a token chooses them."""

import copy
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import count
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._nn.moe import QuantMoE
from .._nn.packed_module import change_class
from .._nn.waves import run_in_waves
from .store import ExpertStore

# A compiled graph can name a layer only by a number.
_by_handle: WeakValueDictionary[int, "StreamedMoE"] = WeakValueDictionary()
_handles = count()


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
        if not torch.compiler.is_compiling():
            return self._stream(x, ids, weights)
        y: Tensor
        if torch.is_grad_enabled():
            y = torch.compiler.disable(StreamedMoE._stream)(self, x, ids, weights)
        else:
            y = torch.ops.metalq_private.streamed_moe(x, ids, weights, self._handle)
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
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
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


# As an operator, the host's part stays out of the compiler's sight, and the graph stays whole.
_library = torch.library.Library("metalq_private", "FRAGMENT")
_library.define(
    "streamed_moe(Tensor x, Tensor ids, Tensor weights, int handle) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("streamed_moe", _streamed_moe, "CompositeExplicitAutograd")
_library.impl("streamed_moe", lambda x, *_: x.new_empty(x.shape), "Meta")
