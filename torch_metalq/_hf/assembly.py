"""Builds a packed model from a config and tensors, without ever holding float matrices."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from .._quantize.patch import adopt_packed, reserve_packed
from . import compat
from .model_classes import auto_class
from .quantizer import attach_quantizer


def _compute_buffers(module: Any, owner: Any = None) -> bool:
    """Those that no checkpoint holds, such as rotary frequencies. Returns whether there are any.

    The nearest model fills one when it initialises the buffer's module, or one around that.
    """
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    names = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
    for name in names:
        module._buffers[name] = torch.empty_like(module._buffers[name], device="cpu")
    within = [_compute_buffers(child, owner) for child in module.children()]
    if has_any := bool(names) or any(within):
        compat.initialise(owner, module)
    return has_any


def empty_packed_model(
    config: Any, formats: Mapping[str, str], dtype: torch.dtype, with_vision: bool = False
) -> Any:
    """A language model with its parameters on meta, packed where `formats` names their key."""
    with torch.device("meta"):
        model = auto_class(config, with_vision).from_config(config, dtype=dtype)
    model.tie_weights()
    _compute_buffers(model)
    reserved = reserve_packed(model, formats)
    if unknown := formats.keys() - reserved.keys():
        raise ValueError(f"{type(model).__name__} has no matrix {min(unknown)}")
    adopt_packed(model, reserved, dict.fromkeys(reserved, dtype))
    return model.eval()


def _own_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """As its state dict, which a model that streams its experts will not give."""
    tensors: dict[str, torch.Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        nn.Module._save_to_state_dict(module, tensors, f"{name}." if name else "", keep_vars=True)
    return tensors


def fill_model(model: Any, load: Callable[[str], torch.Tensor], device: torch.device) -> None:
    """`load` is asked for each tensor of the state dict. A tied one is known by its first key."""
    filled: dict[int, torch.Tensor] = {}
    # The placeholders stay alive in this, so their ids stay distinct.
    empties = _own_tensors(model)
    for key, empty in empties.items():
        if id(empty) not in filled:
            value = load(key)
            if value.shape != empty.shape or value.is_floating_point() != empty.is_floating_point():
                raise ValueError(
                    f"{key} should be {empty.dtype} {list(empty.shape)}, "
                    f"but is {value.dtype} {list(value.shape)}"
                )
            value = value.to(empty.dtype).to(device)
            is_parameter = isinstance(empty, nn.Parameter)
            filled[id(empty)] = nn.Parameter(value, empty.requires_grad) if is_parameter else value
        module_name, _, name = key.rpartition(".")
        setattr(model.get_submodule(module_name), name, filled[id(empty)])
    attach_quantizer(model.to(device))
