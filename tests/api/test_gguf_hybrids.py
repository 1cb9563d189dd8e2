"""GGUF files of the models that have recurrent layers between their attention layers."""

import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import (
    EXPECTED,
    IDS,
    altered,
    contents,
    error,
    fixture,
    logits_of,
    tensor_source,
    values_of,
    with_keys,
)
from tests.support.llama_cpp_runs import llama_cpp_logits, perplexity

HYBRIDS = ["qwen35", "qwen35moe", "qwen3next"]
EXACT = 1e-5


def load(path, **settings):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        return mq.load_gguf(path, device="cpu", **settings)


def save(model, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen3")), path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@torch.no_grad()
def assert_llama_cpp_agrees(model, path):
    ours, theirs = model(IDS).logits[0], llama_cpp_logits(path, IDS[0])
    assert error(ours, theirs) < 1e-4
    assert perplexity(ours, IDS[0]) == pytest.approx(perplexity(theirs, IDS[0]), rel=1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_llama_cpp_runs_what_we_export_as_we_do(name, path):
    model = load(fixture(name)).dequantize()
    save(model, path)
    assert_llama_cpp_agrees(model, path)
    assert error(logits_of(load(path)), EXPECTED[name]) < EXACT


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_given_config_serves(name):
    config = load(fixture(name)).config
    assert error(logits_of(load(fixture(name), config=config)), EXPECTED[name]) < EXACT


def test_joined_tensors_are_parted_and_the_drafting_block_is_left_out(path):
    keys, tensors = contents(fixture("qwen35-joined"))
    joined = ["blk.0.attn_qkv_gate", "blk.0.ssm_beta_alpha", "blk.1.attn_qkv", "blk.2.nextn.enorm"]
    assert {f"{name}.weight" for name in joined} <= tensors.keys()
    assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (3, 1)
    model = load(fixture("qwen35-joined"))
    assert error(logits_of(model), EXPECTED["qwen35"]) < EXACT

    save(model, path)
    keys, tensors = contents(path)
    assert tensors.keys() == contents(fixture("qwen35"))[1].keys()
    assert keys["qwen35.block_count"] == 2
    assert not [key for key in keys if "nextn" in key]


def test_the_first_qwen3next_files_hold_the_projections_as_the_model_does(path):
    rows = load(fixture("qwen3next")).dequantize().model.layers[0].linear_attn.in_proj_qkvz.weight
    tensors = {
        "add": [tensor_source("blk.0.ssm_in.weight", rows.detach())],
        "drop": ["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"],
    }
    model = load(altered("qwen3next", path, **tensors))
    assert error(logits_of(model), EXPECTED["qwen3next"]) < EXACT
    assert_llama_cpp_agrees(model, path)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen35", {"attention.recurrent_layers": None}),
        ("qwen35", {"attention.recurrent_layers": [1, 0], "full_attention_interval": None}),
        ("qwen3next", {"attention.recurrent_layers": None}),
    ],
)
def test_another_way_to_state_the_same_model(name, keys, path):
    assert error(logits_of(load(with_keys(name, path, keys))), EXPECTED[name]) < EXACT


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen35", {"rope.dimension_sections": [1, 1, 1, 1]}, "rotates some of a head's 4 pairs"),
        ("qwen35", {"rope.dimension_sections": None}, "lacks qwen35.rope.dimension_sections"),
        ("qwen35", {"attention.recurrent_layers": [True]}, "should be a list of 2 values"),
        ("qwen35", {"ssm.group_count": 4}, "not a multiple of qwen35.ssm.group_count"),
        ("qwen35", {"ssm.inner_size": 50}, "not a multiple of qwen35.ssm.time_step_rank"),
        ("qwen35", {"ssm.state_size": 2**31}, "ssm.state_size should be"),
        ("qwen35", {"ssm.conv_kernel": 3}, r"ssm_conv1d.weight has shape \[80, 4\]"),
    ],
)
def test_bad_metadata_is_named(name, keys, message, path):
    with pytest.raises(ValueError, match=message):
        load(with_keys(name, path, keys))


def test_a_state_that_would_grow_is_refused(path):
    growth = tensor_source("blk.0.ssm_a", -values_of("qwen35", "blk.0.ssm_a"))
    with pytest.raises(ValueError, match=r"blk\.0\.ssm_a should hold negative numbers"):
        load(altered("qwen35", path, add=[growth]))


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("qwen35", "linear_value_head_dim", 16, "implies linear_value_head_dim=8"),
        ("qwen35", "attention_bias", True, "implies attention_bias=False"),
        ("qwen3next", "norm_topk_prob", False, "implies norm_topk_prob=True"),
    ],
)
def test_what_a_file_cannot_state_is_refused(name, field, value, message, path):
    model = load(fixture(name))
    setattr(model.config, field, value)
    with pytest.raises(ValueError, match=message):
        save(model, path)


def test_sections_that_llama_cpp_would_read_otherwise_are_refused(path):
    model = load(fixture("qwen35"))
    model.config.rope_parameters["mrope_section"] = [1, 2, 1]
    with pytest.raises(ValueError, match=r"cannot state mrope_section=\[1, 2, 1\]"):
        save(model, path)


def test_the_command_exports_the_text_model_of_a_checkpoint_that_takes_images(capsys, tmp_path):
    text = load(fixture("qwen35")).dequantize()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=text.config.to_dict(),
        vision_config=vision | {"out_hidden_size": 32, "num_position_embeddings": 4},
        tie_word_embeddings=True,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    mq.load_gguf_tokenizer(fixture("qwen35")).save_pretrained(tmp_path / "whole")
    paths = (str(tmp_path / name) for name in ("whole", "a.gguf"))
    assert run(capsys, "quantize", *paths, "--format", "f16")[0] == 0
    assert error(logits_of(load(tmp_path / "a.gguf")), EXPECTED["qwen35"]) < EXACT
