"""Routed experts whose weights stay packed."""

from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._formats import quantize
from .._ops.experts import check_expert_count, check_expert_shapes, check_routing_weights
from .._ops.gates import ACTIVATIONS, apply_gate, check_activation
from .._ops.grouped import grouped_linear
from .._ops.moe import moe
from .adapted_experts import AdaptedWeight, change_product
from .float_experts import gate_by_halves, own_gate, takes_every_token
from .packed_module import PackedModule, plain_settings
from .weight_view import READ_ONLY

# Bounds the temporaries of a layer that is not fused.
_MOST_CHUNK_VALUES = 1 << 25

# From x and the ids to a row for each entry.
_Entries = Callable[[Tensor, Tensor], Tensor]


def _float_view(name: str) -> Any:
    def view(self: "QuantMoE") -> Tensor:
        if name not in self._formats or name in self._lent:
            raise AttributeError(name)
        return self._view(name, self._is_transposed)

    return property(view)


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _gate_state(experts: Any, settings: tuple[str, ...]) -> tuple[Any, ...]:
    """All that decides whether a converted module's gate is a fused one, and which.

    The activation's `settings` come by name, since torch 2.11 cannot trace a walk over `__dict__`.
    """
    flags = (experts.has_gate, experts.has_bias, experts.has_post_expert_norm)
    gate = (type(experts)._apply_gate, "_apply_gate" in experts.__dict__)
    activation = experts.act_fn
    if not isinstance(activation, nn.Module):
        return *flags, *gate, activation
    forward = (type(activation).forward, activation.__dict__.get("forward"))
    values = tuple(getattr(activation, name, None) for name in settings)
    return *flags, *gate, *forward, _has_hooks(activation), values


class QuantMoE(PackedModule):
    """Routed, gated experts whose weights stay packed. A new one is all zeros.

    `quantize_model` also turns a transformers experts module into one, which then keeps that
    module's parameter names, flags, biases and gate.
    """

    gate_up_proj = _float_view("gate_up_proj")
    up_proj = _float_view("up_proj")
    down_proj = _float_view("down_proj")

    # The flags of transformers' experts interface. Only a converted module has other values.
    has_gate = True
    has_bias = False
    has_post_expert_norm = False
    is_transposed = False

    # None where the module's own gate runs between two grouped products.
    _fused_activation: str | None
    # A converted module's `_gate_state` when that was found.
    _fused_state: tuple[Any, ...] | None = None
    _float_class: type | None = None
    # The packed parameters whose place an adapter's parametrization holds for the present call.
    _lent: Mapping[str, nn.Parameter] = {}

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        format: str,
        down_format: str | None = None,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_expert_count(num_experts)
        check_activation(activation)
        self.num_experts = num_experts
        self._fused_activation = activation
        gate_up = (num_experts, 2 * intermediate_size, hidden_size)
        down = (num_experts, hidden_size, intermediate_size)
        self._hold_zeros("gate_up_proj", gate_up, format, device, dtype)
        self._hold_zeros("down_proj", down, down_format or format, device, dtype)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str,
        importance: Tensor | None = None,
        *,
        down_format: str | None = None,
        down_importance: Tensor | None = None,
        activation: str = "silu",
    ) -> Self:
        """A packed copy of `gate_up`, `[E, 2I, H]` with the gate first, and `down`, `[E, H, I]`.

        `importance` is `gate_up`'s, `[E, H]` or `[H]`, and `down_importance` is `[E, I]` or `[I]`.
        """
        check_expert_shapes(gate_up.shape, down.shape)
        settings: dict[str, Any] = {"down_format": down_format, "activation": activation}
        layer = cls(*down.shape, format=format, device="meta", dtype=gate_up.dtype, **settings)
        layer.gate_up_proj = quantize(gate_up, format, importance)
        layer.down_proj = quantize(down, down_format or format, down_importance)
        return layer

    @property
    def formats(self) -> Mapping[str, str]:
        """The format of each packed parameter, by its name."""
        return MappingProxyType(self._formats)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]`, `[T, k]`, `[T, k]` -> `[T, H]`. An id that names no expert adds nothing."""
        return self._route(hidden_states, top_k_index, top_k_weights)

    def _packed(self, name: str) -> nn.Parameter:
        return self._lent[name] if name in self._lent else super()._packed(name)

    def __delattr__(self, name: str) -> None:
        if name in self._formats and getattr(getattr(self, name), "is_adapted", False):
            self._lent = {**self._lent, name: self._packed(name)}
            del self._parameters[name]
        else:
            super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name not in self._lent:
            super().register_parameter(name, param)
            return
        lent = vars(self).pop("_lent")
        self._parameters[name] = lent.pop(name)
        if lent:
            self._lent = lent

    def _find_fused_gate(self: Any) -> None:
        """For a converted module."""
        self._fused_activation = _fused_activation_of(self)
        self._fused_state = None
        if self._fused_activation:
            own = plain_settings(self.act_fn) if isinstance(self.act_fn, nn.Module) else ()
            settings = tuple(name for name, _ in own)
            self._fused_state = settings, _gate_state(self, settings)

    def _runs_own_gate(self) -> bool:
        if self._fused_state is None:
            return self._fused_activation is None
        settings, state = self._fused_state
        return bool(state != _gate_state(self, settings)) or self._fused_activation is None

    def _route(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.dim() > 2 and ids.shape[:-1] == x.shape[:-1]:
            return self._route(*(t.flatten(0, -2) for t in (x, ids, weights))).view(x.shape)
        if self._lent or self._runs_own_gate():
            return self._unfused_in_chunks(x, ids, weights, self._resident_entries)
        packed, formats = self._parameters, self._formats
        y: Tensor = moe(
            *(x, ids, weights),
            *(packed["gate_up_proj"], formats["gate_up_proj"]),
            *(packed["down_proj"], formats["down_proj"]),
            self._fused_activation,
        )
        return y

    def _unfused_in_chunks(
        self, x: Tensor, ids: Tensor, weights: Tensor, entries: _Entries
    ) -> Tensor:
        check_routing_weights(weights, ids)
        entry_values = sum(self._packed(name).shape[1] for name in self._formats)
        step = max(1, _MOST_CHUNK_VALUES // max(1, entry_values * ids.shape[-1]))
        if x.shape[0] <= step or x.shape[0] != ids.shape[0]:
            return self._weighted_sum(x, ids, weights, entries)
        chunks = zip(x.split(step), ids.split(step), weights.split(step), strict=True)
        return torch.cat([self._weighted_sum(*chunk, entries) for chunk in chunks])

    def _weighted_sum(
        self: Any, x: Tensor, ids: Tensor, weights: Tensor, entries: _Entries
    ) -> Tensor:
        results = entries(x, ids)
        dropped = (ids < 0) | (ids >= self._packed("down_proj").shape[0])
        if self.has_post_expert_norm:
            results = self._apply_post_expert_norm(results, ids.masked_fill(dropped, 0).flatten())
        weights = weights.masked_fill(dropped, 0).float()
        y: Tensor = (results.unflatten(0, ids.shape) * weights[..., None]).sum(1)
        return y.to(x.dtype)

    def _resident_entries(self, x: Tensor, ids: Tensor) -> Tensor:
        hidden = self._activated(self._grouped(self._first_name, x, ids))
        return self._grouped("down_proj", hidden, ids).flatten(0, 1)

    @property
    def _first_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    def _activated(self, first: Tensor) -> Tensor:
        """From the first product to the second's input, both `[T, k, ...]`."""
        if self._float_class is None and self._fused_activation:
            return apply_gate(first, self._fused_activation)
        hidden = own_gate(self, first.flatten(0, 1))
        return hidden.to(first.dtype).view(*first.shape[:2], hidden.shape[-1])

    def _bias(self, name: str, dtype: torch.dtype) -> Tensor | None:
        return getattr(self, f"{name}_bias").to(dtype) if self.has_bias else None

    def _grouped(self, name: str, x: Tensor, ids: Tensor) -> Tensor:
        weight = (self._packed(name), self._formats[name], self._bias(name, x.dtype))
        y: Tensor = grouped_linear(x, ids, *weight)
        if name not in self._lent:
            return y
        if not isinstance(adapted := getattr(self, name), AdaptedWeight):
            raise RuntimeError(READ_ONLY)
        return y + change_product(adapted, x, ids).to(y.dtype)

    def extra_repr(self) -> str:
        parts = [f"{name}={format}" for name, format in self._formats.items()]
        experts = self._packed("down_proj").shape[0]
        gate = "own" if self._runs_own_gate() else self._fused_activation
        return ", ".join([f"experts={experts}", *parts, f"gate={gate}"])

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_fused_state", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._float_class is not None:
            self._find_fused_gate()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._float_class is None:
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was made at run time.
        return QuantMoE._blank, (self._float_class,), self.__getstate__()

    @classmethod
    def _blank(cls, float_class: type) -> "QuantMoE":
        """Named in pickles, so it must stay."""
        return object.__new__(packed_experts_class(float_class))


class _EveryTokenMoE(QuantMoE):
    """Llama 4's experts, which get a copy of every token for each expert, zero where unchosen."""

    # Not the flag itself, which the float class lacks, and by which PEFT lays an adapter out.
    _is_transposed = True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        experts = self._packed("down_proj").shape[0]
        rows = hidden_states.reshape(experts, -1, hidden_states.shape[-1])
        own = torch.arange(experts, device=rows.device)[:, None]
        # A row of zeros would give zeros, so it need not be multiplied.
        ids = torch.where(rows.any(dim=-1), own, -1).view(-1, 1)
        return self._route(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=rows.dtype))

    def _apply_gate(self: Any, gate_up: Tensor) -> Tensor:
        return gate_by_halves(self, gate_up)


@cache
def packed_experts_class(float_class: type) -> type[QuantMoE]:
    """A class with QuantMoE's forward method, and `float_class`'s gate and norm."""
    base = _EveryTokenMoE if takes_every_token(float_class) else QuantMoE
    return type(f"Quant{float_class.__name__}", (base, float_class), {"_float_class": float_class})


def _fused_activation_of(module: Any) -> str | None:
    """The name of the fused gate that a converted module computes, if there is one."""
    is_default = getattr(module._apply_gate, "__name__", None) == "_default_apply_gate"
    if isinstance(module, _EveryTokenMoE):
        is_default = "_apply_gate" not in vars(module)
    if module.has_bias or module.has_post_expert_norm or not module.has_gate or not is_default:
        return None
    return _name_of(module.act_fn)


def _name_of(activation: Any) -> str | None:
    # By its values, because each activation goes by several classes.
    if isinstance(activation, nn.Module) and (activation.state_dict() or _has_hooks(activation)):
        return None
    sizes = torch.logspace(-3, 4, 100, dtype=torch.float32, device="cpu")
    x = torch.cat([-sizes, sizes])
    y = activation(x.clone())
    matches = (n for n, known in ACTIVATIONS.items() if torch.allclose(y, known(x), atol=1e-5))
    return next(matches, None)
