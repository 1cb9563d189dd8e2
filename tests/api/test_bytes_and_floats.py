"""Packed bytes are not taken for the model's floats."""

import copy
import pickle
from itertools import product

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import torch_metalq as mq
from tests.support.models import TWIN_IDS, assert_matches_twin, moe_model, tiny_model


def encoder():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=160, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config).eval()


MODELS = {
    "tied": tiny_model,
    "untied": lambda: tiny_model("qwen2", tie_word_embeddings=False),
    "conv1d": lambda: tiny_model("gpt2"),
    "experts": lambda: moe_model("gpt_oss"),
    "encoder": encoder,
}


def counts(model):
    ways = list(product([False, True], [model, model.base_model]))
    return [part.num_parameters(exclude_embeddings=exclude) for exclude, part in ways]


@pytest.mark.parametrize("kind", MODELS)
def test_num_parameters_counts_values(kind):
    model = MODELS[kind]()
    expected = counts(model)
    mq.quantize_model(model, "q4_0")
    assert counts(model) == counts(pickle.loads(pickle.dumps(model))) == expected
    floats = sum(p.numel() for p in model.parameters() if p.is_floating_point())
    assert model.num_parameters(only_trainable=True) == floats


def test_streamed_experts_are_counted(tmp_path):
    model = moe_model("mixtral")
    expected = counts(model)
    mq.quantize_model(model, "q8_0")
    model.save_pretrained(tmp_path)
    config = mq.MetalQConfig(expert_budget="50%")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert counts(load(tmp_path, quantization_config=config)) == expected


def test_a_model_without_float_parameters_has_a_dtype(tmp_path):
    model = tiny_model("olmo", eos_token_id=2)
    mq.quantize_model(model, "q8_0")
    assert {p.dtype for p in model.parameters()} == {torch.uint8}
    assert (model.dtype, model.model.dtype) == (torch.float32, torch.float32)
    assert model.generate(TWIN_IDS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 13)
    model.bfloat16().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.dtype == loaded(TWIN_IDS).logits.dtype == torch.bfloat16
    assert loaded.half().dtype == torch.float16
    assert loaded.float().dequantize().dtype == torch.float32


def test_an_adapter_in_float32_does_not_give_the_model_its_dtype():
    model = tiny_model().bfloat16()
    mq.quantize_model(model, "q8_0")
    assert get_peft_model(model, LoraConfig(target_modules=["q_proj"])).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", MODELS)
def test_the_first_parameter_has_the_models_dtype(kind, tmp_path):
    MODELS[kind]().save_pretrained(tmp_path)
    settings = {"quantization_config": mq.MetalQConfig("q8_0"), "dtype": torch.bfloat16}
    model = transformers.AutoModel.from_pretrained(tmp_path, **settings)
    # As sentence-transformers casts the modules that follow its transformer.
    modules = nn.Sequential(nn.ModuleDict({"model": model}), nn.Linear(64, 8))
    modules[1:].to(next(modules[0].parameters()).dtype)
    assert modules[1](model(TWIN_IDS).last_hidden_state).dtype == torch.bfloat16
    assert next(model.parameters()).dtype == torch.bfloat16
    assert sorted(dict(modules.named_parameters())) == sorted(modules.state_dict())
    assert sorted(dict(model.named_parameters())) == sorted(model.state_dict())


def test_modules_keep_their_order_and_dequantising_restores_the_classes():
    original = tiny_model()
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q8_0")
    assert list(dict(model.named_modules())) == list(dict(original.named_modules()))
    assert len(list(nn.Sequential(model, model).modules())) == 1 + len(list(model.modules()))
    assert list(map(type, model.dequantize().modules())) == list(map(type, original.modules()))


def test_a_model_that_casts_its_mask_to_its_first_parameters_dtype():
    original = tiny_model("openai-gpt")
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q8_0")
    assert_matches_twin(model, original, input_ids=TWIN_IDS, attention_mask=(TWIN_IDS != 5).long())
