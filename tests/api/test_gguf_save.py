"""save_gguf, against what llama.cpp's converter writes, and through load_gguf."""

import copy
import runpy
import sys
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from tests.support.gguf_fixtures import (
    LONGROPE,
    NAMES,
    YARN,
    contents,
    error,
    fixture,
    logits_of,
    rope,
)
from tests.support.models import SMOLLM2, fill_repeatably, tiny_model
from tests.support.targets import DEVICES, parametrize

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "longrope": ("llama", rope(LONGROPE)),
    "mscale": ("qwen3", rope(YARN, mscale=2.0, mscale_all_dim=0.5)),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granitemoe": ("granitemoe", EXPERTS | {"logits_scaling": 3}),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 16, "sliding_window": 6, "sliding_window_pattern": 2},
    ),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]},
    ),
}


def build(case):
    kind, settings = MODELS[case]
    return fill_repeatably(tiny_model(kind, **copy.deepcopy(settings)))


@pytest.fixture(scope="module")
def tokenizer():
    return mq.load_gguf_tokenizer(fixture("qwen3"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def assert_same_weights(found, expected):
    theirs = expected.state_dict()
    assert found.state_dict().keys() == theirs.keys()
    for key, tensor in found.state_dict().items():
        if tensor.dtype == torch.uint8:
            assert torch.equal(tensor, theirs[key].cpu()), key
        else:
            # Gemma's norms gain 1 and lose it again.
            torch.testing.assert_close(tensor, theirs[key].cpu().float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_file_is_written_as_the_converter_wrote_it(name, path):
    model = mq.load_gguf(fixture(name), device="cpu")
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture(name)), path)
    (keys, tensors), (their_keys, their_tensors) = contents(path), contents(fixture(name))
    if name == "glm4moe":
        # Its MTP head borrows the model's last norm, and is written with a copy.
        their_tensors["blk.2.nextn.shared_head_norm.weight"] = their_tensors["output_norm.weight"]

    assert tensors.keys() == their_tensors.keys()
    for tensor, theirs in their_tensors.items():
        ours = tensors[tensor]
        assert ours.shape == theirs.shape
        if "rope_freqs" in tensor or "gate_inp_shexp" in tensor:
            torch.testing.assert_close(ours.load(), theirs.load().float())
        else:
            assert ours.ggml_type == theirs.ggml_type
            assert torch.equal(ours.load(), theirs.load()), tensor
    architecture = their_keys["general.architecture"]
    assert keys["general.architecture"] == architecture
    if name.startswith("nemotron_h"):
        # These rotate nothing.
        del their_keys[f"{architecture}.rope.dimension_count"]
    for key, value in their_keys.items():
        # llama.cpp does not read this one; it gets rope.scaling.attn_factor.
        if key.startswith(f"{architecture}.") and not key.endswith("yarn_attn_factor"):
            assert keys[key] == value, key
    assert error(logits_of(mq.load_gguf(path, device="cpu")), logits_of(model)) < 1e-6


@pytest.mark.parametrize("format", ["q4_1", None])
@pytest.mark.parametrize("case", MODELS)
def test_a_model_comes_back_unchanged(case, format, tokenizer, path):
    model = build(case)
    if format:
        mq.quantize_model(model, format, skip=["o_proj"], overrides={"down_proj": "q8_0"})
    before = copy.deepcopy(model)
    mq.save_gguf(model, tokenizer, path)
    loaded = mq.load_gguf(path, device="cpu")
    assert_same_weights(model, before)
    assert_same_weights(loaded, model)
    # A last bit of a factor can change how an activation is rounded for a packed weight.
    assert error(logits_of(loaded), logits_of(model)) < (1e-2 if format else 1e-5)


@parametrize("device", DEVICES)
def test_from_any_device(device, tokenizer, path):
    model = build("gpt-oss")
    mq.quantize_model(model, "q4_0")
    mq.save_gguf(model.to(device, torch.bfloat16), tokenizer, path)
    assert_same_weights(mq.load_gguf(path, device="cpu"), model)


def test_a_model_packed_by_from_pretrained(tokenizer, path, tmp_path):
    build("qwen3moe").save_pretrained(tmp_path / "float")
    settings = mq.MetalQConfig("q5_0")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=settings)
    mq.save_gguf(model, tokenizer, path)
    assert_same_weights(mq.load_gguf(path, device="cpu"), model)
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"general.{key}"].contents() for key in ("name", "file_type")] == ["float", 8]


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_float_matrices_keep_their_dtype_and_the_rest_is_float32(dtype, kind, tokenizer, path):
    model = build("granitemoe").to(dtype)
    mq.save_gguf(model, tokenizer, path)
    tensors = tensors_in(path)
    for name, tensor in tensors.items():
        assert tensor.tensor_type.name == ("F32" if "norm" in name or "gate_inp" in name else kind)
    table = torch.tensor(tensors["token_embd.weight"].data).view(dtype)
    assert torch.equal(table, model.model.embed_tokens.weight)


def test_the_head_is_left_out_only_while_it_is_tied(tokenizer, path):
    model = build("llama")
    mq.save_gguf(model, tokenizer, path)
    assert "output.weight" not in tensors_in(path)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(160, 64))
    mq.save_gguf(model, tokenizer, path)
    assert torch.equal(torch.tensor(tensors_in(path)["output.weight"].data), model.lm_head.weight)


def test_the_models_end_tokens_are_kept(tokenizer, path):
    model = build("llama")
    model.generation_config.eos_token_id = [2, 10, 11, 12]
    with pytest.warns(UserWarning, match="no room to mark"):
        mq.save_gguf(model, tokenizer, path)
    assert mq.load_gguf(path, device="cpu").generation_config.eos_token_id == [2, 10, 11]


def test_a_model_that_cannot_be_written_leaves_the_old_file(tokenizer, path):
    path.write_bytes(b"old")
    extended, resized = build("llama"), build("llama")
    extended.model.layers[0].adapter = torch.nn.Linear(2, 2, bias=False)
    resized.config.intermediate_size = 32
    for model, message in [
        (tiny_model(hidden_act="gelu"), "implies hidden_act"),
        (extended, "no place for model.layers.0.adapter.weight"),
        (resized, r"gate_proj.weight should be float \[32, 64\]"),
        (build("llama").model, "expected a whole causal language model"),
        (build("llama").to("meta"), "on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            mq.save_gguf(model, tokenizer, path)
    with pytest.raises(TypeError, match="expected a transformers model"):
        mq.save_gguf(torch.nn.Linear(2, 2), tokenizer, path)
    with pytest.raises(TypeError, match="expected a transformers tokenizer"):
        mq.save_gguf(build("llama"), None, path)
    assert path.read_bytes() == b"old"


@pytest.mark.slow
def test_smollm2_goes_through_a_file_and_the_example_chats_with_it(path, monkeypatch, capsys):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    mq.quantize_model(model, "q8_0")
    mq.save_gguf(model, tokenizer, path)

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs, own_inputs = (
        each.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        for each in (tokenizer, mq.load_gguf_tokenizer(path))
    )
    loaded = mq.load_gguf(path, device="cpu")
    assert torch.equal(loaded(**own_inputs).logits, model(**inputs).logits)

    monkeypatch.setattr(sys, "argv", ["gguf_chat.py", str(path), chat[0]["content"]])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gguf_chat.py"))
    assert "Paris" in capsys.readouterr().out
