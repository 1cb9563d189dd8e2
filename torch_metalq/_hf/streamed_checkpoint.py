"""Keeps a saved folder's experts from `from_pretrained`, and streams them instead."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from .._gguf.disk import identify
from .._stream import Amount
from .._stream.stored import StoredMatrix, StoredTensor
from . import compat
from .mapped import copy_off_file
from .streaming import is_distributed, packed_experts, plan_store, stream_experts

_LENGTH = struct.Struct("<Q")


def _tensors_in(file: str) -> Iterator[tuple[str, StoredTensor]]:
    """safetensors has checked the header already, but does not tell where a tensor is."""
    if not file.endswith(".safetensors"):
        raise ValueError(f"experts can be streamed from safetensors files, but not from {file}")
    path = Path(file).absolute()
    with path.open("rb") as stream:
        identity = identify(stream.fileno())
        (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    for key, entry in header.items():
        yield key, StoredTensor(path, identity, _LENGTH.size + length + entry["data_offsets"][0])


class StreamedCheckpoint:
    def __init__(
        self,
        model: Any,
        files: Sequence[str],
        key_in_model: Callable[[str], str],
        budget: Amount,
        device: torch.device,
    ) -> None:
        """The model is on meta, and has its packed shapes."""
        if not files:
            raise ValueError("experts can be streamed from a folder, but not from a state dict")
        if is_distributed(model):
            raise ValueError("an expert budget cannot be combined with a distributed_config")
        stored = {key_in_model(key): place for file in files for key, place in _tensors_in(file)}
        self._store = plan_store(
            model, lambda key, shape: StoredMatrix(shape, (stored[key],)), budget, device
        )
        self._hidden = packed_experts(model)
        outlines = {}
        for key, (module, names) in self._hidden.items():
            for name in names:
                # No longer a parameter to load, but the model's initialisation looks for it.
                vars(module)[name] = outlines[f"{key}.{name}"] = module._parameters.pop(name)
        compat.leave_unloaded(model, outlines)

    def restore_shapes(self) -> None:
        for module, names in self._hidden.values():
            module._parameters.update({name: vars(module).pop(name) for name in names})

    def finish(self, model: Any) -> None:
        """Once the layers have their packed classes."""
        stream_experts(model, self._store)
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise ValueError("a model that streams its experts must be on one device")
        # On the file's mapped pages, a file that shrank would be a crash.
        copy_off_file(chain(model.parameters(), model.buffers()))
