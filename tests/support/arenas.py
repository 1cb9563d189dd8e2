"""Streamed layers put together from private parts, and switches on how they are read."""

import copy
from contextlib import contextmanager
from unittest import mock

from tests.support.streamed import TOP_K
from torch_metalq._gguf.disk import identify
from torch_metalq._stream import budget as budgets
from torch_metalq._stream.arena import ExpertStore
from torch_metalq._stream.files import StoredLayer, StoredMatrix, StoredTensor
from torch_metalq._stream.layer import make_streamed


@contextmanager
def buffers_of_at_most(size):
    with mock.patch.object(budgets, "MOST_BUFFER_BYTES", size):
        yield


@contextmanager
def file_cache(is_used):
    """Without it every read goes to the workers, as it does from a disk, and on macOS."""
    read = StoredLayer.read_if_cached if is_used else lambda *_: False
    with mock.patch.object(StoredLayer, "read_if_cached", read):
        yield


def write_layers(path, layers):
    """Each is a dict of uint8 `[experts, rows, row_bytes]`."""
    tensors = [tensor for layer in layers for tensor in layer.values()]
    path.write_bytes(b"".join(b"odd" + tensor.numpy().tobytes() for tensor in tensors))
    with path.open("rb") as file:
        identity = identify(file.fileno())
    offset, stored = 0, []
    for layer in layers:
        matrices = {}
        for name, tensor in layer.items():
            matrices[name] = StoredMatrix(tensor.shape, (StoredTensor(path, identity, offset + 3),))
            offset += 3 + tensor.numel()
        stored.append(StoredLayer(matrices))
    return stored


def streamed_twins(layers, stored, budget, top_k=TOP_K):
    twins = [copy.deepcopy(layer).to("meta") for layer in layers]
    make_streamed(twins, ExpertStore(stored, top_k, budget))
    return twins
