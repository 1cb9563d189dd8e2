"""Recognises transformers' experts modules, and computes their parts before they are packed."""

from dataclasses import dataclass
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .packed_module import PackedModule

# The name under which `trial_experts` is registered as an implementation of transformers' experts.
TRIAL_IMPLEMENTATION = "metalq_trial"

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


def experts_per_token(config: Any) -> int | None:
    """As a transformers config states it, under any of its names."""
    stated = (getattr(config, name, None) for name in _TOP_K_NAMES)
    return next((value for value in stated if isinstance(value, int) and value > 0), None)


def takes_every_token(float_class: Any) -> bool:
    """Whether these experts are told nothing of the router's choice."""
    return list(signature(float_class.forward).parameters) == ["self", "hidden_states"]


def own_gate(experts: Any, rows: Tensor) -> Tensor:
    hidden: Tensor = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return hidden


def gate_by_halves(experts: Any, gate_up: Tensor) -> Tensor:
    """That of experts which take every token, and have no method for it."""
    gate, up = gate_up.chunk(2, dim=-1)
    gated: Tensor = experts.act_fn(gate) * up
    return gated


@dataclass(frozen=True)
class FloatExperts:
    """One of transformers' experts modules, before it is packed."""

    module: nn.Module
    # The two parameters that hold the experts' matrices.
    names: tuple[str, str]
    is_transposed: bool

    def matrix(self, name: str) -> Tensor:
        """As `[experts, rows, K]`."""
        parameter: Tensor = getattr(self.module, name)
        return parameter.mT if self.is_transposed else parameter

    def projected(self, x: Tensor, weight: Tensor, expert: int) -> Tensor:
        """One expert's first product, with its bias. `weight` is `[rows, K]`."""
        has_bias = getattr(self.module, "has_bias", False)
        bias = getattr(self.module, f"{self.names[0]}_bias")[expert] if has_bias else None
        return nn.functional.linear(x, weight, None if bias is None else bias.to(weight.dtype))

    def activated(self, first: Tensor) -> Tensor:
        """From the first product to the second's input."""
        module: Any = self.module
        if takes_every_token(type(module)):
            return gate_by_halves(module, first)
        return own_gate(module, first)


def trial_experts(_: nn.Module, *arguments: Any) -> tuple[Any, ...]:
    return arguments


def _try_forward(module: nn.Module, changes: dict[str, Any], *arguments: Any) -> Any:
    """What the class's forward method gives on a copy with other attributes. None if it fails."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    try:
        return type(module).forward(twin, *arguments)
    except Exception:
        return None


def _follows_the_interface(module: nn.Module) -> bool:
    """Whether it leaves all to the configured implementation, which works from its flags alone.

    A subclass with a forward method of its own has the flags too, but may do anything.
    """
    config = SimpleNamespace(_experts_implementation=TRIAL_IMPLEMENTATION)
    # These can only be passed on.
    arguments = (object(), object(), object())
    for training in (False, True):
        answer = _try_forward(module, {"config": config, "training": training}, *arguments)
        if not isinstance(answer, tuple) or answer != arguments:
            return False
    return True


def _gates_every_token(module: Any) -> bool:
    """Whether it computes what Llama 4's experts do, tried with two narrow experts."""
    # A further parameter may do nothing only for now.
    if len(module._parameters) != 2:
        return False
    width = getattr(module, "hidden_size", 8)
    generator = torch.Generator().manual_seed(0)
    x, gate_up, down = (
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 3, width), (2, width, 8), (2, 4, width))
    )
    gate, up = (x @ gate_up).chunk(2, dim=-1)
    expected = ((gate.sin() * up) @ down).flatten(0, 1)
    changes = {"gate_up_proj": gate_up, "down_proj": down, "act_fn": torch.sin, "num_experts": 2}
    y = _try_forward(module, {**changes, "training": True}, x.flatten(0, 1))
    is_alike = isinstance(y, Tensor) and (y.shape, y.dtype) == (expected.shape, expected.dtype)
    return is_alike and bool(y.allclose(expected))


def float_experts(module: nn.Module) -> FloatExperts | None:
    """None for any other module. It is told without importing transformers."""
    has_gate = getattr(module, "has_gate", True)
    names = ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    is_stacked = all(getattr(module._parameters.get(name), "ndim", None) == 3 for name in names)
    if not is_stacked or isinstance(module, PackedModule):
        return None
    if takes_every_token(type(module)):
        return FloatExperts(module, names, True) if _gates_every_token(module) else None
    if hasattr(module, "is_transposed") and _follows_the_interface(module):
        return FloatExperts(module, names, bool(module.is_transposed))
    return None
