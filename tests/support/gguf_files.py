"""GGUF files for the container's tests."""

import struct
from contextlib import contextmanager
from functools import partial

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from torch_metalq._gguf import GgufError, TensorSource, write_gguf

AWKWARD_NAME = "modèle à moi.gguf"
Q2_0 = 42
PLAIN = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}
NUMBERS = {
    Value.UINT8: 255,
    Value.INT8: -128,
    Value.UINT16: 65535,
    Value.INT16: -32768,
    Value.UINT32: 2**32 - 1,
    Value.INT32: -(2**31),
    Value.UINT64: 2**64 - 1,
    Value.INT64: -(2**63),
    Value.FLOAT32: 0.375,
    Value.FLOAT64: 0.1,
    Value.BOOL: True,
}


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def one_of_each_type():
    """Bytes for a [2, 3, 256] tensor of every type that the gguf package knows."""
    sizes = gguf.GGML_QUANT_SIZES.items()
    return {kind: noise(2, 3, 256 // values * nbytes) for kind, (values, nbytes) in sizes}


def source(name, tensor, ggml_type=Type.F32, shape=None):
    return TensorSource(name, tensor.shape if shape is None else shape, ggml_type, lambda: tensor)


def write_weights(path, metadata, weights):
    """`weights` gives each name a tensor, its shape in values and its type."""
    sources = [source(name, tensor, kind, shape) for name, (tensor, shape, kind) in weights.items()]
    write_gguf(path, metadata, sources)
    return path


def sources_of(file):
    infos = file.tensors.values()
    return [TensorSource(t.name, t.shape, t.ggml_type, partial(file.read, t.name)) for t in infos]


@contextmanager
def their_writer(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def fails(path, cause):
    with pytest.raises(GgufError) as caught:
        yield
    assert str(path) in str(caught.value)
    assert cause in str(caught.value).replace(str(path), "")


# Files laid out by hand, for what no writer would write.


def text(data):
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def entry(name, ggml_shape, kind=Type.F32, offset=0):
    rank = len(ggml_shape)
    return text(name) + struct.pack(f"<I{rank}QIQ", rank, *ggml_shape, kind, offset)


def by_hand(keys=(), entries=(), data=b"", version=3, alignment=32):
    counts = struct.pack("<IQQ", version, len(entries), len(keys))
    header = b"".join([b"GGUF", counts, *keys, *entries])
    return header + bytes(-len(header) % alignment) + data


def small_file(path):
    metadata = {"general.alignment": 8, "s": "text", "t": ["a", "bc"], "n": [[1.5], [2]], "b": True}
    tensors = [
        source("blocks", noise(2, 18), Q2_0, (2, 64)),
        source("empty", torch.ones(0, 3)),
        source("floats", torch.ones(2, 1, 3)),
    ]
    write_gguf(path, metadata, tensors)
    return path.read_bytes()
