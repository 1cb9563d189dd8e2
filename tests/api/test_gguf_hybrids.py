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
    write_gguf,
)
from tests.support.llama_cpp_runs import llama_cpp_logits, perplexity
from tests.support.models import fill_repeatably, tiny_model

HYBRIDS = ["qwen35", "qwen35moe", "qwen3next", "lfm2", "lfm2moe"]
HYBRIDS += ["granitehybrid", "granitehybrid-dense", "nemotron_h", "nemotron_h_moe"]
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


ATTENTION, MAMBA = "full_attention", "linear_attention"
GRANITE = {"mamba_n_heads": 4, "mamba_d_state": 8, "shared_intermediate_size": 32}
GRANITE |= {"position_embedding_type": "rope", "attention_multiplier": 0.1}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 8}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
MODELS = {
    "derived width": ("lfm2", {"layer_types": ["conv", ATTENTION], "block_multiple_of": 96}),
    "own head": (
        "lfm2_moe",
        {"layer_types": ["conv", ATTENTION], "tie_word_embeddings": False, "num_dense_layers": 0}
        | {"num_experts": 6, "moe_intermediate_size": 32},
    ),
    "rotating": (
        "granitemoehybrid",
        GRANITE | {"layer_types": [MAMBA, ATTENTION], "attention_bias": True},
    ),
    "attention alone": (
        "granitemoehybrid",
        GRANITE | {"layer_types": [ATTENTION] * 2, "num_local_experts": 0},
    ),
    "attention and experts": ("granitemoehybrid", GRANITE | {"layer_types": [ATTENTION] * 2}),
    "biases": (
        "nemotron_h",
        NEMOTRON | {"layers_block_type": [MAMBA, ATTENTION, "mlp"], "mlp_bias": True},
    ),
    "wide experts": (
        "nemotron_h",
        NEMOTRON | {"layers_block_type": [MAMBA, ATTENTION, "moe"], "num_nextn_predict_layers": 1},
    ),
    "one key head": (
        "qwen3_5_text",
        {"layer_types": [MAMBA, ATTENTION], "linear_num_key_heads": 1, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_other_settings_reach_llama_cpp_and_come_back(case, path):
    kind, settings = MODELS[case]
    model = fill_repeatably(tiny_model(kind, vocab_size=64, **settings))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.pow_(0.2)
    save(model, path)
    assert not [key for key in contents(path)[0] if "nextn" in key]
    assert error(logits_of(load(path)), logits_of(model)) < EXACT
    assert_llama_cpp_agrees(model, path)

    mq.quantize_model(model, "q4_1")
    save(model, path)
    assert error(logits_of(load(path)), logits_of(model)) < 1e-2


@pytest.mark.parametrize("name", [*HYBRIDS, "qwen35-joined"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_imatrix_reaches_the_columns_that_llama_cpp_measured(name, path):
    """Each entry here is its matrix's largest magnitudes, which must follow the weights."""
    entries = []
    for tensor, source in contents(fixture(name))[1].items():
        is_drafting = name == "qwen35-joined" and tensor.startswith("blk.2.")
        if source.ggml_type and tensor.startswith("blk.") and not is_drafting:
            sums = source.load().float().abs().amax(-2).view(-1, source.shape[-1])
            entries.append(tensor_source(f"{tensor}.in_sum2", sums))
            entries.append(tensor_source(f"{tensor}.counts", torch.ones(len(sums), 1)))
    write_gguf(path, {"general.type": "imatrix"}, entries)
    model = load(fixture(name)).dequantize()
    importance = mq.read_imatrix(path, model)
    keys = [key for key in importance if key.endswith("out_proj.weight")]
    assert keys
    for key in keys:
        assert torch.equal(importance[key], model.get_parameter(key).abs().amax(0))


def test_joined_tensors_are_parted_and_the_drafting_block_is_kept(path):
    keys, tensors = contents(fixture("qwen35-joined"))
    joined = ["blk.0.attn_qkv_gate", "blk.0.ssm_beta_alpha", "blk.1.attn_qkv", "blk.2.nextn.enorm"]
    assert {f"{name}.weight" for name in joined} <= tensors.keys()
    assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (3, 1)
    model = load(fixture("qwen35-joined"))
    assert error(logits_of(model), EXPECTED["qwen35"]) < EXACT

    save(model, path)
    keys, tensors = contents(path)
    trunk = {name for name in tensors if not name.startswith("blk.2.")}
    assert trunk == contents(fixture("qwen35"))[1].keys()
    assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (3, 1)


def test_a_file_of_the_drafting_block_alone_is_named_as_such(path):
    names = contents(fixture("qwen35-joined"))[1]
    trunk = [name for name in names if name.startswith(("blk.0.", "blk.1."))]
    with pytest.raises(ValueError, match="give the model's main file"):
        load(altered("qwen35-joined", path, drop=trunk))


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
        ("lfm2", {"attention.sliding_window": 0, "attention.causal": True}),
        ("granitehybrid-dense", {"expert_count": None, "expert_shared_feed_forward_length": None}),
        ("nemotron_h", {"attention.layer_norm_rms_epsilon": 1e-4, "rope.freq_base": 1e4}),
        (
            "nemotron_h_moe",
            {
                "block_count": 4,
                "nextn_predict_layers": 1,
                "attention.head_count_kv": [0, 0, 2, 2],
                "feed_forward_length": [0, 16, 0, 16],
            },
        ),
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
        ("lfm2", {"attention.causal": False}, "centres the convolutions"),
        ("lfm2", {"attention.sliding_window": 8}, "has no sliding window"),
        ("lfm2", {"attention.head_count_kv": [4, 2]}, "either 0 or one number up to 4"),
        ("lfm2moe", {"expert_gating_func": 1}, "takes a sigmoid"),
        ("granitehybrid", {"ssm.group_count": 2}, "ssm.group_count is 2, but transformers needs"),
        ("granitehybrid", {"ssm.inner_size": 32}, "twice the embedding length"),
        ("nemotron_h", {"feed_forward_length": [0, 40, 40]}, "a layer with key heads has no width"),
        ("nemotron_h", {"feed_forward_length": [8, 0, 40]}, "either 0 or one number"),
        ("nemotron_h", {"ssm.group_count": 3}, "not a multiple of nemotron_h.ssm.group_count"),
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
        ("lfm2", "conv_bias", True, "implies conv_bias=False"),
        ("lfm2", "is_causal", False, "implies is_causal=True"),
        ("lfm2moe", "routed_scaling_factor", 2.0, "implies routed_scaling_factor=1.0"),
        ("granitehybrid", "time_step_limit", (0.0, 0.1), "cannot state time_step_limit"),
        ("granitehybrid", "mamba_n_groups", 2, "implies mamba_n_groups=1"),
        ("nemotron_h", "layer_types", ["moe", "full_attention", "mlp"], "both mlp and moe layers"),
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
