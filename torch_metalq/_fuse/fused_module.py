"""What fused modules share.

A module is fused by a change of class, and holds nothing new. Each call looks at its children
afresh, so hooks, adapters and new weights need no notice.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._nn import QuantLinear
from .._nn.packed_module import change_class
from .report import FusionReport

# A projection's packed weight, format and bias.
Operands = tuple[Tensor, str, Tensor | None]
# The name, class and settings of each child that a fused forward skips: activations and dropouts.
Bystanders = tuple[tuple[str, Any, tuple[tuple[str, object], ...]], ...]

has_global_hooks: Callable[[], Any] = torch.nn.modules.module._has_any_global_hook


class FusedModule(nn.Module):
    _unfused: ClassVar[Any]
    # What was confirmed. Its `forward` is the method that the class had then.
    _plan: ClassVar[Any]

    @classmethod
    def over(cls, unfused: type, plan: Any) -> type[Self]:
        made: type[Self] = _subclass(cls, unfused, plan)  # type: ignore[arg-type]
        return made

    @classmethod
    def adopt(cls, module: nn.Module, plan: Any) -> None:
        change_class(module, cls.over(type(module), plan))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Without the plan: the code that it confirms may differ where the pickle is opened.
        return FusionReport._blank, (self._unfused,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


@cache
def _subclass(mixin: type, unfused: type, plan: Any) -> Any:
    # The name stays, because transformers and accelerate look layers up by it.
    return type(unfused.__name__, (mixin, unfused), {"_unfused": unfused, "_plan": plan})


def unfused_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_unfused", type(module))


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward method."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def can_skip(children: dict[str, Any], bystanders: Bystanders) -> bool:
    for name, kind, settings in bystanders:
        child: Any = children.get(name)
        if type(child) is not kind or is_watched(child):
            return False
        if kind is nn.Dropout:
            if child.training and child.p:
                return False
        elif settings and any(getattr(child, key, None) != value for key, value in settings):
            return False
    return True


def linear_operands(linear: Any, dtype: torch.dtype) -> Operands | None:
    """None for a projection that has to be called."""
    if type(linear) is not QuantLinear or linear._tiled_as or is_watched(linear):
        return None
    parameters: dict[str, Any] = linear._parameters
    # Reading `linear.bias` would take longer than all the rest.
    bias = parameters["bias"] if "bias" in parameters else linear.bias  # noqa: SIM401
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    return parameters["weight"], linear._formats["weight"], bias


def why_called(module: nn.Module) -> str | None:
    """For a module that a fused parent would otherwise bypass."""
    if "forward" in vars(module):
        return "its forward method has been replaced"
    return "it has hooks" if is_watched(module) else None


def why_linear_is_called(linear: nn.Module) -> str | None:
    if type(linear) is QuantLinear:
        return "it reorders its input" if linear._tiled_as else why_called(linear)
    if any(isinstance(inner, QuantLinear) for inner in linear.modules()):
        return "it is wrapped, as by an adapter"
    return "it is not packed"
