"""Tiny random models as llama.cpp's converter wrote them, and altered copies of those files.

Each was a transformers model with weights that its file's type holds exactly, and a tokenizer
trained on Newton's Opticks. It was saved and put through the `convert_hf_to_gguf.py` of
llama-cpp-python 0.3.38, which was told the byte-level tokenizers' `pre` names.
`logits*.safetensors` are from those transformers models in float32, under each file's name, and
`sentencepiece_ids.json` is from the sentencepiece library.

| File | Besides its architecture, it has |
|---|---|
| llama | biases, a tied head, and `rope_freqs` that are not Llama 3's |
| llama3 | Llama 3.2's `rope_freqs`, and heads wider than the hidden size implies |
| mistral | Q8_0, and linear rope scaling |
| qwen2, qwen3 | YaRN; qwen3 with its own betas and attention factor |
| gemma3 | seven layers, a window of 5, two rope bases, and capped logits |
| gemma4 | per-layer embeddings, and two layers that share keys and values and have a doubled MLP |
| gemma4-moe | experts beside the MLP, and a full layer whose one key head is also its value head |
| gemma2 | a window of 5, and capped scores; its logits are from eager attention |
| deepseek2 | V2's softmax, queries without a latent, and YaRN with an mscale of 0.707 |
| deepseek3, glm4-moe-lite | a dense first layer; deepseek3 with YaRN and groups of experts |
| glm4moe | norms on the heads, and a layer that predicts a further token |
| glm4v, qwen3vl, qwen3vlmoe | rope sections; they are the text models of ones that take images |
| mistral3 | YaRN with an mscale_all_dim, and queries that grow from 8 tokens on |
| olmo3 | a window of 5, and YaRN in the full layer |
| phi3 | LongRoPE from 16 tokens on three quarters of each head, and a window of 9 |
| granite | F32 |
| gpt-oss | MXFP4 experts, a window of 5, and YaRN without rounding |
| qwen35, qwen3next | three value heads for each key head; qwen35 with its tensors left apart |
| qwen35-joined | the same model with joined tensors, and a block that predicts a further token |
| qwen35moe | attention first, and YaRN on three eighths of each head |
| lfm2, lfm2moe | lfm2 with a width that its config derives; lfm2moe with a leading dense layer |
| granitehybrid, granitehybrid-dense | no rotation; experts beside a shared one, or neither |
| nemotron_h, nemotron_h_moe | two groups of Mamba heads; latent experts that are chosen by group |
"""

from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

import torch_metalq as mq
from torch_metalq._gguf import TensorSource, open_gguf, write_gguf

FOLDER = Path(__file__).parents[1] / "fixtures" / "gguf"
EXPECTED = {k: v for path in FOLDER.glob("logits*.safetensors") for k, v in load_file(path).items()}
IDS = EXPECTED.pop("ids")
NAMES = sorted(EXPECTED)


def fixture(name):
    return FOLDER / f"{name}.gguf"


@torch.no_grad()
def logits_of(model):
    """The last three positions of a short prompt and a long one, as in `EXPECTED`."""
    ids = IDS.to(model.device)
    return torch.stack([model(ids[:, :count]).logits[0, -3:] for count in (8, 24)]).float().cpu()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def tensor_source(name, tensor, ggml_type=0, shape=None):
    return TensorSource(name, shape or tensor.shape, ggml_type, lambda: tensor)


def contents(path):
    """The metadata, and a source for each tensor by its name."""
    file = open_gguf(path)
    return file.metadata, {
        name: tensor_source(name, file.read(name), info.ggml_type, info.shape)
        for name, info in file.tensors.items()
    }


def contents_that_load(name):
    """A fixture's, without its last layer if that only predicts further tokens."""
    keys, tensors = contents(fixture(name))
    prefix = keys["general.architecture"]
    if keys.pop(f"{prefix}.nextn_predict_layers", 0):
        keys[f"{prefix}.block_count"] -= 1
        last = f"blk.{keys[f'{prefix}.block_count']}."
        tensors = {each: source for each, source in tensors.items() if not each.startswith(last)}
    return keys, tensors


def altered(name, path, metadata=None, add=(), drop=()):
    """A copy of a fixture. A key whose value is None is dropped, and added tensors replace."""
    keys, tensors = contents(fixture(name))
    keys = {key: value for key, value in (keys | (metadata or {})).items() if value is not None}
    tensors |= {source.name: source for source in add}
    write_gguf(path, keys, [source for source in tensors.values() if source.name not in drop])
    return path


def with_keys(name, path, keys, **tensors):
    """As `altered`, for the keys under the architecture's name."""
    prefix = contents(fixture(name))[0]["general.architecture"]
    return altered(name, path, {f"{prefix}.{k}": value for k, value in keys.items()}, **tensors)


def widen_in_place(path):
    keys, tensors = contents(path)
    write_gguf(path, keys, [tensor_source(n, _values(each)) for n, each in tensors.items()])


def values_of(name, tensor):
    return _values(contents(fixture(name))[1][tensor])


def _values(source):
    stored = source.load()
    if stored.is_floating_point():
        return stored.float()
    return torch.from_numpy(gguf.dequantize(stored.numpy(), source.ggml_type))


def retyped(name, tensor, format):
    weight = values_of(name, tensor)
    if format == "f32":
        return tensor_source(tensor, weight)
    packed = mq.quantize(weight, format)
    return tensor_source(tensor, packed, mq.FORMATS[format].ggml_type, weight.shape)


def split(name, folder):
    """In three shards, named as llama-gguf-split names them."""
    metadata, tensors = contents(fixture(name))
    paths = [folder / f"model-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for index, path in enumerate(paths):
        keys = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(3),
            "split.tensors.count": np.int32(len(tensors)),
        }
        write_gguf(path, keys if index else metadata | keys, list(tensors.values())[index::3])
    return paths


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [3.0] * 8}


def rope(parameters, **more):
    parameters = {"rope_theta": 100.0, **parameters, **more}
    return {"rope_parameters": parameters, "max_position_embeddings": 256}
