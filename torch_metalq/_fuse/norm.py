"""RMS norms: inside the product that follows, or else in a launch of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.checks import FLOAT_DTYPES
from .._ops.norm import rms_norm
from .fused_module import FusedModule, is_watched
from .probes import activations, agree, require, twin

# A norm's weight, its epsilon, and whether it scales by one plus the weight.
NormOperands = tuple[Tensor | None, float, bool]
NO_NORM: NormOperands = (None, 0.0, False)

_EPSILONS = ("variance_epsilon", "eps", "epsilon")


@dataclass(frozen=True)
class NormPlan:
    forward: Callable[..., Any]
    epsilon_name: str
    one_plus: bool


class FusedNorm(FusedModule):
    def _operands(self, x: Tensor) -> NormOperands | None:
        plan, weight, dtype = self._plan, self._parameters.get("weight"), x.dtype
        if weight is None or weight.dtype != dtype or dtype not in FLOAT_DTYPES:
            return None
        if self._unfused.forward is not plan.forward:
            return None
        return weight, getattr(self, plan.epsilon_name), plan.one_plus

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler can merge a plain norm with its neighbours.
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            operands = self._operands(args[0])
            if operands is not None:
                return rms_norm(args[0], *operands)
        return self._unfused.forward(self, *args, **kwargs)


def absorb(norm: Any, x: Tensor) -> tuple[Tensor, NormOperands]:
    """What to give a product that should see `norm(x)`. `norm` may be None."""
    if norm is None:
        return x, NO_NORM
    if isinstance(norm, FusedNorm) and not is_watched(norm):
        operands = norm._operands(x)
        if operands is not None:
            return x, operands
    return norm(x), NO_NORM


def _epsilon_name(module: nn.Module) -> str | None:
    return next((name for name in _EPSILONS if isinstance(vars(module).get(name), float)), None)


def looks_like_norm(module: nn.Module) -> bool:
    return module._parameters.get("weight") is not None and _epsilon_name(module) is not None


def confirm_norm(norm: Any) -> NormPlan:
    other = "it is not a plain RMS norm"
    name = _epsilon_name(norm)
    assert name is not None
    tensors = [*norm.parameters(), *norm.buffers()]
    require(len(tensors) == 1 and tensors[0].dim() == 1 and not norm._modules, other)
    require(len(signature(type(norm).forward).parameters) == 2, other)
    x = activations(0, len(norm.weight))
    variants = {False, True}
    # With another epsilon too, to see that the attribute is what the norm reads.
    for training, epsilon in ((False, getattr(norm, name)), (True, 0.3)):
        copy = twin(norm, training)
        setattr(copy, name, epsilon)
        found, unit = copy(x.clone()), x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        variants = {v for v in variants if agree(found, unit * (copy.weight + v))}
    require(variants, other)
    copy._parameters["weight"] = copy.weight.bfloat16()
    require(copy(x.bfloat16()).dtype == torch.bfloat16, "it changes its input's dtype")
    return NormPlan(type(norm).forward, name, variants.pop())
