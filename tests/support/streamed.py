"""Small models and layers that stream their experts, and their resident twins."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.models import tiny_model
from torch_metalq._gguf.disk import identify
from torch_metalq._hf.generation import cache_argument
from torch_metalq._stream import pools
from torch_metalq._stream.layer import make_streamed
from torch_metalq._stream.store import ExpertStore
from torch_metalq._stream.stored import PAGE, StoredLayer, StoredMatrix, StoredTensor

EXPERTS, TOP_K = 4, 2
# An expert of these sizes takes one page, two and three.
FORMATS = ["q4_0", "q8_0", "f16"]
LEAST, WHOLE = TOP_K * 3 * PAGE, EXPERTS * 6 * PAGE
IDS = torch.tensor([[3, 14, 15, 9, 26, 53, 58, 7, 32]])


def mixed_model():
    model = tiny_model(
        "granitemoe",
        num_hidden_layers=len(FORMATS),
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        initializer_range=0.2,
    )
    overrides = {f"layers.{index}.*.experts": format for index, format in enumerate(FORMATS)}
    mq.quantize_model(model, "q8_0", overrides=overrides)
    return model


def load_folder(folder, budget, device="cpu", **settings):
    config = mq.MetalQConfig(expert_budget=budget)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device, **settings
    )


@torch.no_grad()
def logits(model, ids=IDS):
    """Of a prompt, and then of two tokens through the cache."""
    ids = ids.to(model.device)
    outputs = [model(ids[:, :-2], use_cache=True)]
    cache = outputs[0].past_key_values
    outputs += [model(token, **{cache_argument(): cache}) for token in ids[:, -2:].split(1, dim=1)]
    return torch.cat([output.logits for output in outputs], dim=1).cpu()


@contextmanager
def buffers_of_at_most(size):
    with mock.patch.object(pools, "MOST_BUFFER_BYTES", size):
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
