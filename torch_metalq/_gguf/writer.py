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
from gguf import GGUFValueType
from numpy.typing import NDArray
from torch import Tensor

from .._base.files import replacing_file
from .disk import byte_runs
from .layout import (
    ALIGNMENT_KEY,
    DEEPEST_NESTING,
    LONGEST_NAME,
    MAGIC,
    NUMBER_DTYPES,
    TEXT_ERRORS,
    GgufError,
    about,
    aligned,
    quote,
    tensor_type,
)

_VERSION = 3
# ggml keeps a name, and the zero that ends it, in 64 bytes.
_LONGEST_TENSOR_NAME = 63

_NUMBER_TYPES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}
# llama.cpp insists on these first choices: uint32 for a size, and int32 for token types.
_SCALAR_INTEGERS = ("uint32", "int32", "int64", "uint64")
_ARRAY_INTEGERS = ("int32", "int64", "uint64")
_ARRAYS = (list, tuple, bytes, bytearray, np.ndarray)


@dataclass(frozen=True)
class TensorSource:
    name: str
    # In values, outermost first.
    shape: Sequence[int]
    ggml_type: int
    # Gives what `GgufFile.read` would, on any device. Plain types may also come as their bytes.
    load: Callable[[], Tensor]


def _encode_string(text: str) -> bytes:
    try:
        data = text.encode("utf-8", TEXT_ERRORS)
    except UnicodeEncodeError:
        raise GgufError(f"{quote(text)} cannot be written as UTF-8") from None
    return struct.pack("<Q", len(data)) + data


def _as_numbers(items: Sequence[Any], integers: Sequence[str]) -> NDArray[Any]:
    types = set(map(type, items))
    if len(types) == 1 and isinstance(items[0], bool | np.generic):
        return np.array(items)
    if all(issubclass(kind, int) and kind is not bool for kind in types):
        least, most = min(items), max(items)
        for dtype in integers:
            if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
                return np.array(items, dtype)
        raise GgufError("an integer does not fit in 64 bits")
    if types <= {int, float}:
        try:
            with np.errstate(over="raise"):
                return np.array(items, np.float32)
        except (FloatingPointError, OverflowError):
            raise GgufError("a number is too large for float32; give a numpy.float64") from None
    names = " mixed with ".join(sorted(kind.__name__ for kind in types))
    raise GgufError(f"GGUF has no type for {names}")


def _encode_numbers(numbers: NDArray[Any]) -> tuple[int, bytes]:
    dtype = numbers.dtype.newbyteorder("=")
    if dtype not in _NUMBER_TYPES:
        raise GgufError(f"GGUF has no type for {dtype}")
    return _NUMBER_TYPES[dtype], numbers.astype(dtype).tobytes()


def _encode_items(items: Any, integers: Sequence[str], depth: int) -> tuple[int, bytes]:
    """Their common type, and their bytes."""
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OU":
        return _encode_numbers(items)
    # An empty list lands here. One of numbers can be given as a NumPy array; of strings, only so.
    if all(isinstance(item, str) for item in items):
        return GGUFValueType.STRING, b"".join(map(_encode_string, items))
    if all(isinstance(item, _ARRAYS) for item in items):
        return GGUFValueType.ARRAY, b"".join(_encode_array(item, depth + 1) for item in items)
    return _encode_numbers(_as_numbers(items, integers))


def _encode_array(items: Any, depth: int) -> bytes:
    if depth > DEEPEST_NESTING:
        raise GgufError(f"arrays are nested more than {DEEPEST_NESTING} deep")
    if isinstance(items, bytes | bytearray):
        items = np.frombuffer(items, np.uint8)
    kind, data = _encode_items(items, _ARRAY_INTEGERS, depth)
    return struct.pack("<IQ", kind, len(items)) + data


def _encode_value(value: Any) -> bytes:
    """A value with its type before it."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    kind, data = _encode_items([value], _SCALAR_INTEGERS, depth=0)
    return struct.pack("<I", kind) + data


def _encode_name(name: str, longest: int) -> bytes:
    if not isinstance(name, str) or not 0 < len((encoded := _encode_string(name))[8:]) <= longest:
        raise GgufError(f"a name must be a string of 1 to {longest} bytes")
    return encoded


def _encode_header(
    metadata: Mapping[str, Any], tensors: Sequence[TensorSource], alignment: int
) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        with about(f"key {quote(key)}"):
            parts += [_encode_name(key, LONGEST_NAME), _encode_value(value)]
    offset, names = 0, set()
    for tensor in tensors:
        if tensor.name in names:
            raise GgufError(f"the tensor {quote(tensor.name)} appears twice")
        names.add(tensor.name)
        shape = tuple(map(int, tensor.shape))
        with about(f"tensor {quote(tensor.name)}"):
            nbytes = tensor_type(tensor.ggml_type).nbytes(shape)
            parts.append(_encode_name(tensor.name, _LONGEST_TENSOR_NAME))
        fields = (len(shape), *reversed(shape), tensor.ggml_type, offset)
        parts.append(struct.pack(f"<I{len(shape)}QIQ", *fields))
        offset += aligned(nbytes, alignment)
    return b"".join(parts)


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
