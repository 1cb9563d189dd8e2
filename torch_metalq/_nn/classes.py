"""Turns float layers into packed ones and back.

A module changes class rather than being replaced, so hooks and references to it hold.
"""

from collections.abc import Mapping
from types import MethodType

import torch
from torch import nn

from .. import _ops
from .._formats import Format
from .conv1d import is_conv1d, packed_conv1d_class
from .embedding import packed_embedding_class
from .float_experts import float_experts
from .linear import QuantLinear
from .moe import QuantMoE, packed_experts_class
from .packed_module import PackedModule


def change_class(module: nn.Module, new_class: type) -> None:
    module.__class__ = new_class
    # accelerate's hooks keep the method that they wrap.
    if "_old_forward" in module.__dict__:
        module.__dict__["_old_forward"] = MethodType(new_class.forward, module)  # type: ignore[attr-defined]


def make_packed(module: nn.Module, formats: Mapping[str, Format], dtype: torch.dtype) -> None:
    """The parameters that `formats` names already hold their packed bytes."""
    float_class: type = type(module)
    if experts := float_experts(module):
        activation = experts.fused_activation()
        change_class(module, packed_experts_class(float_class))
        assert isinstance(module, QuantMoE)
        module._fused_activation = activation
    elif isinstance(module, nn.Embedding):
        change_class(module, packed_embedding_class(float_class))
    elif is_conv1d(float_class):
        change_class(module, packed_conv1d_class(float_class))
    else:
        change_class(module, QuantLinear)
    assert isinstance(module, PackedModule)
    for name, format in formats.items():
        module._hold(name, module._packed(name), format, dtype)


def _float_class(name: str, module: PackedModule) -> type:
    known: type | None = getattr(module, "_float_class", None)
    plain = (kind for kind in (nn.Linear, nn.Embedding) if isinstance(module, kind))
    if found := known or next(plain, None):
        return found
    raise TypeError(f"{name} is a QuantMoE that was made directly, so it has no float class")


def unpack_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Give every packed layer its float class and decoded weights. Tied weights stay tied."""
    modules = {
        module: _float_class(name, module)
        for name, module in model.named_modules()
        if isinstance(module, PackedModule)
    }
    # A packed parameter is freed once its last user is unpacked, so its id is taken beforehand.
    ids = {(m, name): id(m._packed(name)) for m in modules for name in m._formats}
    # Beside an adapter, the other parameters are frozen, and these should stay so.
    trains = all(p.requires_grad for p in model.parameters() if p.is_floating_point())
    decoded: dict[int, nn.Parameter] = {}
    for module, float_class in modules.items():
        for name, format in module._formats.items():
            if (key := ids[module, name]) not in decoded:
                values = _ops.dequantize(module._packed(name), format, dtype or module._dtype)
                is_transposed = getattr(module, "is_transposed", False)
                values = values.mT.contiguous() if is_transposed else values
                decoded[key] = nn.Parameter(values, trains)
        for name in module._formats:
            module._parameters[name] = decoded[ids[module, name]]
        for attribute in ("_formats", "_dtype", "_fused_activation"):
            module.__dict__.pop(attribute, None)
        change_class(module, float_class)
