"""Tiny random transformers models, and their float twins."""

import copy

import numpy as np
import torch
import transformers

from tests.support.references import ggml_decode

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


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
            is_transposed = getattr(module, "is_transposed", False)
            with torch.no_grad():
                target = getattr(twin.get_submodule(name), parameter)
                target.copy_(decoded.mT if is_transposed else decoded)
    return twin
