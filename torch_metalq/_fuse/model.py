"""Fuses a model in place."""

from typing import Any

from torch import nn

from .._nn.classes import change_class
from .._nn.packed_module import PackedModule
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
    (looks_like_layer, confirm_layer, FusedLayer),
)


def _fuse_module(module: nn.Module) -> str | None:
    """Returns the reason if the module looks like something that can be fused, but is not."""
    if unfused_class(module) is not type(module):
        change_class(module, unfused_class(module))
    elif isinstance(module, FusedModule):
        # Its class has been extended since, as by a parametrisation.
        return None
    for looks_like, confirm, fused_class in _KINDS:
        if not looks_like(module):
            continue
        # accelerate's replacement calls the class's method.
        if "forward" in vars(module) and "_old_forward" not in vars(module):
            return "its forward method has been replaced"
        try:
            with probing():
                fused_class.adopt(module, confirm(module))
        except UnconfirmedError as reason:
            return str(reason)
        break
    return None


class FusedOnLoad(FusedModule):
    """A module that is being unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _fuse_module(self)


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
    return describe(model, {module: reason for module, reason in reasons.items() if reason})
