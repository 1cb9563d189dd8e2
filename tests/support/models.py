"""Tiny random transformers models, and their float twins."""

import copy
import inspect
from functools import cache

import numpy as np
import torch
import transformers

from tests.support.references import ggml_decode, relative_error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The name under which this release of transformers passes a cache.
_INPUTS = inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _INPUTS else "past_key_values"


def tiny_model(kind="llama", **settings):
    sizes = {
        "vocab_size": 160,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": True,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def fill_repeatably(model):
    """The same weights under any release of torch or transformers."""
    random = np.random.RandomState(0)
    for _, parameter in sorted(model.named_parameters()):
        values = torch.from_numpy(random.standard_normal(tuple(parameter.shape)))
        parameter.data.copy_(0.2 * values if parameter.dim() > 1 else values.exp())
    return model


def save_tiny_model(folder, template=True):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    if not template:
        tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=128).save_pretrained(folder)
    return str(folder)


def decoded_twin(original, packed_model):
    """A copy of the float model that holds what gguf decodes from the packed one."""
    twin = copy.deepcopy(original)
    for name, module in packed_model.named_modules():
        formats = {"weight": module.format} if hasattr(module, "packed") else {}
        for parameter, format in getattr(module, "formats", formats).items():
            decoded = ggml_decode(module.state_dict()[parameter].cpu(), format)
            is_transposed = getattr(module, "_is_transposed", False)
            with torch.no_grad():
                target = getattr(twin.get_submodule(name), parameter)
                target.copy_(decoded.mT if is_transposed else decoded)
    return twin


MOE_SIZES = {"num_experts_per_tok": 2, "initializer_range": 0.05}
MOE_KINDS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "eos_token_id": 2},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1},
        **{"first_k_dense_replace": 0, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "num_key_value_heads": 4},
    },
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 0.5},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
}


def moe_model(kind, **settings):
    model = tiny_model(kind, **MOE_SIZES | MOE_KINDS[kind] | settings)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data.normal_(std=0.1)
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@cache
def real_tokenizer(**settings):
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2, **settings)


TWIN_IDS = torch.tensor(
    [[5, 17, 100, 42, 9, 77, 3, 150, 64, 31, 8], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]]
)


def formats_of(report):
    return {layer.name: layer.format for layer in report.layers}


def assert_matches_twin(model, original, **inputs):
    twin = decoded_twin(original, model)
    inputs = {
        name: value.to(model.device) for name, value in (inputs or {"input_ids": TWIN_IDS}).items()
    }
    with torch.no_grad():
        assert relative_error(model(**inputs).logits, twin(**inputs).logits) <= 2e-2
