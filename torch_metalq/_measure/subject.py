"""The model under test: a real one, or a well-known shape with random weights."""

import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from .._device import device_for
from .._formats.recipes import DEFAULT_RECIPE
from .._nn.float_experts import experts_per_token
from .._quantize.survey import find_matrices, parameter_bytes
from .._stream import find_store


def _shape(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size")
    heads = ("num_attention_heads", "num_key_value_heads")
    return {
        "model_type": model_type,
        **dict(zip((*names, *heads, "vocab_size"), sizes, strict=True)),
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        **others,
    }


def _granite(experts: int, top_k: int) -> dict[str, Any]:
    return {
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    }


_QWEN3_MOE = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}

# transformers' defaults give the rest: the delta nets' heads, and attention in every fourth layer.
_QWEN3_5 = {"head_dim": 256, "tie_word_embeddings": False}
_QWEN3_5_MOE = _QWEN3_5 | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

_GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA4_E4B = _GEMMA4 | {
    "sliding_window": 512,
    "num_kv_shared_layers": 18,
    "hidden_size_per_layer_input": 256,
}
_GEMMA4_MOE = _GEMMA4 | {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}

# Their configs, as far as they bear on speed.
SHAPES = {
    "llama-3-8b": _shape("llama", 32, 4096, 14336, 32, 8, 128256, tie_word_embeddings=False),
    "llama-3.2-1b": _shape("llama", 16, 2048, 8192, 32, 8, 128256),
    "smollm2-135m": _shape("llama", 30, 576, 1536, 9, 3, 49152),
    "granite-3.1-1b-a400m": _shape("granitemoe", 24, 1024, 512, 16, 8, 49155, **_granite(32, 8)),
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, **_QWEN3_MOE),
    "qwen3.5-9b": _shape("qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, **_QWEN3_5),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, **_QWEN3_5_MOE),
    "gemma-4-e4b": _shape("gemma4_text", 42, 2560, 10240, 8, 2, 262144, **_GEMMA4_E4B),
    "gemma-4-26b-a4b": _shape("gemma4_text", 30, 2816, 2112, 16, 8, 262144, **_GEMMA4_MOE),
    "tiny": _shape("llama", 2, 64, 96, 4, 2, 320),
    "tiny-moe": _shape("granitemoe", 2, 64, 32, 4, 2, 320, **_granite(4, 2)),
}


def _cut(shape: dict[str, Any], layers: int) -> dict[str, Any]:
    """Its first layers. Those that share keys and values are the last."""
    cut = shape | {"num_hidden_layers": layers}
    if shared := shape.get("num_kv_shared_layers"):
        cut["num_kv_shared_layers"] = max(0, shared + layers - shape["num_hidden_layers"])
    return cut


def usual_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device_for(device).is_gpu else torch.float32


@dataclass(frozen=True)
class Subject:
    # What the command line calls a MODEL, or a key of SHAPES.
    name: str
    is_shape: bool
    device: torch.device
    dtype: torch.dtype
    # Cuts a shape short.
    layers: int | None = None
    expert_budget: str | None = None

    def _config(self) -> Any:
        from .._hf.random_models import config_of
        from .._hf.source import Source

        if self.is_shape:
            shape = SHAPES[self.name]
            return config_of(_cut(shape, self.layers) if self.layers else shape)
        source = Source.named(self.name)
        if source.is_gguf:
            return source.load(torch.device("cpu"), self.dtype, self.expert_budget)[0].config
        return source.config

    def _random(self, format: str | None) -> Any:
        from .._hf.random_models import random_model

        return random_model(self._config(), format, self.device, self.dtype)

    def packed(self, format: str | None) -> tuple[Any, Any, str]:
        """The model, its tokenizer, and a name for its weights."""
        from .._hf.loading import load_quantized
        from .._hf.packing import Packing
        from .._hf.random_models import byte_tokenizer
        from .._hf.source import Source

        label = format or DEFAULT_RECIPE
        if self.is_shape:
            return self._random(label), byte_tokenizer(), label
        loaded = load_quantized(
            Source.named(self.name),
            Packing(format),
            self.device,
            self.dtype,
            expert_budget=self.expert_budget,
        )
        return loaded.model, loaded.tokenizer, label if loaded.report else "as stored"

    def in_float(self) -> Any:
        from .._hf.source import Source

        if self.is_shape:
            return self._random(None)
        source = Source.named(self.name)
        model, _ = source.load(self.device, self.dtype)
        return model.dequantize() if source.comes_packed else model

    def outline(self) -> Any:
        """The float model without its values."""
        from .._hf.assembly import empty_packed_model

        return empty_packed_model(self._config(), {}, self.dtype)


def sharing_weights(model: Any) -> Any:
    """A copy of the modules over the same tensors. Packing or fusing it leaves the original."""
    shared = chain(model.parameters(), model.buffers(), filter(None, [find_store(model)]))
    return copy.deepcopy(model, {id(part): part for part in shared})


def _shares_read(model: Any) -> dict[int, float]:
    """By a parameter's id, the share of it that a token reads, where that is not all."""
    top_k, shares = experts_per_token(model.config.get_text_config()), {}
    for matrix in find_matrices(model):
        if all(isinstance(use.module, torch.nn.Embedding) for use in matrix.uses):
            shares[id(matrix.parameter)] = 1 / len(matrix.parameter)
        elif matrix.parameter.dim() == 3 and top_k:
            shares[id(matrix.parameter)] = top_k / len(matrix.parameter)
    return shares


def bytes_per_token(model: Any) -> int:
    """Of weights: the chosen experts alone, and one row of a table that is not also the head."""
    shares = _shares_read(model)
    unread = sum(p.nbytes * (1 - shares.get(id(p), 1)) for p in model.parameters())
    store = find_store(model)
    streamed = store.top_k * sum(layer.expert_bytes for layer in store.layers) if store else 0
    return round(parameter_bytes(model) - unread) + streamed
