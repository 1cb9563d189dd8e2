"""Recognises transformers' experts modules, without importing transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._backends import ACTIVATIONS
from .moe import takes_every_token


@dataclass(frozen=True)
class FloatExperts:
    module: nn.Module
    # The two parameters that hold the experts' matrices.
    names: tuple[str, str]
    is_transposed: bool

    def matrix(self, name: str) -> torch.Tensor:
        """As `[experts, rows, K]`."""
        parameter: torch.Tensor = getattr(self.module, name)
        return parameter.mT if self.is_transposed else parameter

    def fused_activation(self) -> str | None:
        """The name of the fused gate that this module computes, if there is one."""
        module: Any = self.module
        if not takes_every_token(type(module)):
            has_extras = module.has_bias or getattr(module, "has_post_expert_norm", False)
            is_default = getattr(module._apply_gate, "__name__", None) == "_default_apply_gate"
            if has_extras or not module.has_gate or not is_default:
                return None
        return _name_of(module.act_fn)


def _name_of(activation: Any) -> str | None:
    # By its values, because each activation goes by several classes.
    if isinstance(activation, nn.Module) and activation.state_dict():
        return None
    sizes = torch.logspace(-3, 4, 100, dtype=torch.float32, device="cpu")
    x = torch.cat([-sizes, sizes])
    y = activation(x.clone())
    matches = (n for n, known in ACTIVATIONS.items() if torch.allclose(y, known(x), atol=1e-5))
    return next(matches, None)


def _follows_the_interface(module: nn.Module) -> bool:
    """A subclass with a forward method of its own has the flags too, but may do anything."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_qualname.startswith("use_experts_implementation.")


def float_experts(module: nn.Module) -> FloatExperts | None:
    if takes_every_token(type(module)):
        has_gate = is_transposed = True
    elif _follows_the_interface(module):
        has_gate, is_transposed = bool(module.has_gate), bool(module.is_transposed)
    else:
        return None
    names = ("gate_up_proj" if has_gate else "up_proj", "down_proj")
    if any(getattr(module._parameters.get(name), "ndim", None) != 3 for name in names):
        return None
    return FloatExperts(module, names, is_transposed)
