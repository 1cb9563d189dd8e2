"""Writing a GGUF file, one tensor at a time.

The gguf package's writer cannot write an empty array, and its errors hide a full disk.
"""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from .._base.files import replacing_file
from .disk import byte_runs
from .layout import ALIGNMENT_KEY, MAGIC, GgufError, about, aligned, quote, tensor_type
from .values import encode_name, encode_value

_VERSION = 3
# ggml keeps a name, and the zero that ends it, in 64 bytes.
_LONGEST_TENSOR_NAME = 63


@dataclass(frozen=True)
class TensorSource:
    name: str
    # In values, outermost first.
    shape: Sequence[int]
    ggml_type: int
    # Gives what `GgufFile.read` would, on any device. Plain types may also come as their bytes.
    load: Callable[[], Tensor]


def _encode_header(
    metadata: Mapping[str, Any], tensors: Sequence[TensorSource], alignment: int
) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        with about(f"key {quote(key)}"):
            parts += [encode_name(key), encode_value(value)]
    offset, names = 0, set()
    for tensor in tensors:
        if tensor.name in names:
            raise GgufError(f"the tensor {quote(tensor.name)} appears twice")
        names.add(tensor.name)
        shape = tuple(map(int, tensor.shape))
        with about(f"tensor {quote(tensor.name)}"):
            nbytes = tensor_type(tensor.ggml_type).nbytes(shape)
            parts.append(encode_name(tensor.name, _LONGEST_TENSOR_NAME))
        fields = (len(shape), *reversed(shape), tensor.ggml_type, offset)
        parts.append(struct.pack(f"<I{len(shape)}QIQ", *fields))
        offset += aligned(nbytes, alignment)
    return b"".join(parts)


def metadata_bytes(metadata: Mapping[str, Any]) -> int:
    return len(_encode_header(metadata, (), 1))


def _alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get(ALIGNMENT_KEY, gguf.GGUF_DEFAULT_ALIGNMENT)
    is_uint32 = type(value) in (int, np.uint32) and 0 < value < 2**32
    if not is_uint32 or int(value).bit_count() != 1:
        raise GgufError(f"ggml needs {ALIGNMENT_KEY} to be a uint32 power of two, got {value!r}")
    return int(value)


def _load(source: TensorSource) -> Tensor:
    kind, shape = tensor_type(source.ggml_type), tuple(source.shape)
    tensor = source.load()
    forms = [(kind.dtype, kind.stored_shape(shape)), (torch.uint8, kind.packed_shape(shape))]
    if (tensor.dtype, tuple(tensor.shape)) not in forms:
        raise GgufError(
            f"tensor {quote(source.name)}: {kind.name} {list(shape)} needs {kind.dtype} "
            f"{list(kind.stored_shape(shape))}, got {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.detach().cpu().contiguous()


def write_gguf(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Sequence[TensorSource]
) -> None:
    """Write version 3. Whatever is at `path` stays as it is until the new file is whole.

    An int is written as uint32 and a list of them as int32, or wider where that does not fit. A
    float is written as float32, and bytes as uint8. A NumPy scalar or array keeps its type.
    """
    with about(f"cannot write {os.fspath(path)}"):
        alignment = _alignment(metadata)
        header = _encode_header(metadata, tensors, alignment)
        with replacing_file(path) as temporary, temporary.open("wb") as file:
            file.write(header + bytes(-len(header) % alignment))
            for source in tensors:
                # Bound to no name, so that each tensor is freed before the next is loaded.
                file.writelines(byte_runs(_load(source)))
                file.write(bytes(-file.tell() % alignment))
