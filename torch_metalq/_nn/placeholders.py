"""A float model on the meta device, made ready for weights that arrive already packed."""

from collections.abc import Mapping

import torch
from torch import nn

from .._formats import Format, find_format
from .classes import make_packed
from .packed_module import PackedModule, frozen
from .survey import Use, find_matrices


def reserve_packed(model: nn.Module, formats: Mapping[str, str]) -> dict[str, Format]:
    """Give each matrix that `formats` names by key its packed shape. Modules keep their class.

    Returns the format of every such key, and of those tied to one.
    """
    reserved = {}
    for matrix in find_matrices(model):
        name = next((formats[use.key] for use in matrix.uses if use.key in formats), None)
        if name is None:
            continue
        format = find_format(name)
        size = (*matrix.shape[:-1], format.row_bytes(matrix.shape[-1]))
        placeholder = frozen(torch.empty(size, dtype=torch.uint8, device="meta"))
        for use in matrix.uses:
            use.module._parameters[use.parameter_name] = placeholder
            reserved[use.key] = format
    return reserved


def adopt_packed(
    model: nn.Module, formats: Mapping[str, Format], dtypes: Mapping[str, torch.dtype]
) -> None:
    """Make a packed layer of each module in which a parameter that `formats` names is uint8."""
    for module_name, module in model.named_modules():
        keys = {name: Use(module_name, module, name).key for name in module._parameters}
        own = {
            name: formats[key]
            for name, key in keys.items()
            if key in formats and module.get_parameter(name).dtype == torch.uint8
        }
        if own:
            make_packed(module, own, dtypes[keys[next(iter(own))]])


def packed_formats(model: nn.Module) -> dict[str, str]:
    """The format of each packed parameter, by its key in the state dict."""
    return {
        Use(module_name, module, name).key: format
        for module_name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedModule)
        for name, format in module._formats.items()
    }
