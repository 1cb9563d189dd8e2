"""Fuses a model in place."""

from types import MethodType
from typing import Any

from torch import nn

from .._nn.packed_module import PackedModule, change_class
from .._quantize.patch import AFTER_PACKING
from .delta_net import FusedDeltaNet, looks_like_delta_net
from .delta_net_trial import confirm_delta_net
from .fused_module import FusedModule, unfused_class
from .layer import FusedLayer, confirm_layer, looks_like_layer
from .mlp import FusedMlp, confirm_mlp, looks_like_mlp
from .norm import FusedNorm, confirm_norm, looks_like_norm
from .outcomes import describe
from .probes import UnconfirmedError, probing
from .report import FusionReport

_KINDS = (
    (looks_like_norm, confirm_norm, FusedNorm),
    (looks_like_mlp, confirm_mlp, FusedMlp),
    (looks_like_delta_net, confirm_delta_net, FusedDeltaNet),
    (looks_like_layer, confirm_layer, FusedLayer),
)


def _fuse_module(module: nn.Module) -> str | None:
    """Returns the reason if the module looks like something that can be fused, but is not."""
    state = vars(module)
    # Removing accelerate's hooks leaves the module's own method behind as an attribute.
    if state.get("forward") == MethodType(type(module).forward, module):
        del state["forward"]
    # While those hooks are on, their replacement follows the class.
    is_replaced = "forward" in state and "_old_forward" not in state
    if isinstance(module, FusedModule):
        # A replacement, or a subclass such as a parametrisation's, may call the fused method.
        if is_replaced or unfused_class(module) is type(module):
            return None
        change_class(module, unfused_class(module))
    for looks_like, confirm, fused_class in _KINDS:
        if not looks_like(module):
            continue
        if is_replaced:
            return "its forward method has been replaced"
        try:
            with probing():
                fused_class.adopt(module, confirm(module))
        except UnconfirmedError as reason:
            return str(reason)
        break
    return None


def fuse_delta_nets(model: nn.Module) -> None:
    """One that is left alone runs its own code, and `fuse` says why."""
    for module in filter(looks_like_delta_net, model.modules()):
        _fuse_module(module)


def unfuse_delta_nets(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedDeltaNet):
            change_class(module, unfused_class(module))


class FusedOnLoad(FusedModule):
    """A module that is being unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        change_class(self, self._unfused)
        _fuse_module(self)


def _blank(_: type, unfused_class: type) -> nn.Module:
    blank: nn.Module = object.__new__(FusedOnLoad.over(unfused_class, None))
    return blank


# A pickle reaches a class method through its class, and this one is public.
FusionReport._blank = classmethod(_blank)


def fuse(model: nn.Module) -> FusionReport:
    """Make a packed model's layers run in fewer launches, in place, and report on each.

    A norm, gated block or decoder layer is fused only if a trial shows that it computes what its
    structure suggests. Parameters, state dict keys and saving are unchanged. A part that has hooks
    or an adapter, now or later, takes its ordinary path for as long as it does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        return FusionReport({}, {"": "it has no packed layers; call quantize_model first"})
    reasons = {module: _fuse_module(module) for module in model.modules()}
    # A model from a pickle may have been packed by a release that did less for it.
    for notify in AFTER_PACKING:
        notify(model)
    return describe(model, {module: reason for module, reason in reasons.items() if reason})
