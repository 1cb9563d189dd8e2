"""A float model that runs without fitting in memory, since its matrices stay in its checkpoint."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from .._base.text import note
from .._nn.packed_module import frozen
from .._quantize.survey import find_matrices
from .._quantize.unread import UnreadWeight
from . import compat
from .outline import float_outline
from .source import Source
from .weight_files import opened

_Readers = Mapping[str, Callable[[], Tensor]]


def _read(path: Path, key: str) -> Tensor:
    # Mapped afresh, so that its pages are given back when the tensor goes.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor


def _stored(paths: list[Path]) -> _Readers:
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        with opened(path) as file:
            readers |= {key: partial(_read, path, key) for key in file.offset_keys()}
    return readers


def _checked(key: str, shape: torch.Size, read: Callable[[], Tensor]) -> Tensor:
    if (values := read()).shape != shape:
        raise ValueError(
            f"{key} is {list(values.shape)} in the checkpoint, but {list(shape)} in the model"
        )
    return values


def _untie_what_differs(model: Any, readers: _Readers) -> None:
    """As transformers does, whatever the config says."""
    for first, *others in (matrix.uses for matrix in find_matrices(model)):
        for use in others:
            is_apart = first.key in readers and use.key in readers
            if is_apart and not torch.equal(readers[first.key](), readers[use.key]()):
                own = use.module._parameters
                own[use.parameter_name] = copy.deepcopy(own[use.parameter_name])


def _fill(model: Any, readers: _Readers, dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns the key of a tensor that the checkpoint lacks, if there is one."""
    _untie_what_differs(model, readers)
    dtypes, empties = compat.loading_dtypes(model, dtype), model.state_dict(keep_vars=True)
    large = {id(m.parameter) for m in find_matrices(model) if m.takes_activations or m.is_table}
    filled: dict[int, Tensor] = {}
    for key, empty in empties.items():
        if key in readers and id(empty) not in filled:
            read = partial(_checked, key, empty.shape, readers[key])
            own_dtype = dtypes.get(key, empty.dtype)
            if id(empty) in large:
                filled[id(empty)] = UnreadWeight(read, empty.shape, own_dtype, device)
            else:
                values = read().to(own_dtype, copy=True).to(device)
                filled[id(empty)] = frozen(values) if isinstance(empty, nn.Parameter) else values
    if missing := [key for key, empty in empties.items() if id(empty) not in filled]:
        return str(missing[0])
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            own = {name: tensor for name, tensor in held.items() if tensor is not None}
            held.update(
                {n: filled[id(t)] if id(t) in filled else t.to(device) for n, t in own.items()}
            )
    return None


def unread_model(source: Source, device: torch.device, dtype: torch.dtype | str) -> Any:
    """The source's float model. It is loaded whole only if it cannot be read by parts."""
    # With its index, as any tensor's device has.
    device = torch.empty(0, device=device).device
    if paths := source.safetensors_files():
        model = float_outline(source, dtype)
        own_dtype = model.dtype
        readers = compat.converted_readers(model, _stored(paths))
        if (missing := _fill(model, readers, own_dtype, device)) is None:
            return model
    reason = f"lacks {missing}" if paths else "has no safetensors files"
    note(f"{source.name} {reason}, so its float model is loaded whole")
    return source.load(device, dtype)[0]
