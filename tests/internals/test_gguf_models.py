"""What is checked before any weight of a model is read from a GGUF file, or written to one."""

import gguf
import pytest
import torch
from transformers import AutoConfig

import torch_metalq as mq
from tests.support.gguf_fixtures import (
    LONGROPE,
    NAMES,
    altered,
    contents,
    fixture,
    rope,
    tensor_source,
)
from torch_metalq._gguf import GgufError, GgufFile
from torch_metalq._hf.gguf import check_exportable
from torch_metalq._hf.gguf.families import architectures
from torch_metalq._hf.gguf.leftovers import WatchedConfig


@pytest.fixture
def no_weight_is_read(monkeypatch):
    def forbid():
        read_into = GgufFile.read_into

        def checked(self, name, out):
            assert name.startswith("rope_"), f"{name} was read"
            read_into(self, name, out)

        monkeypatch.setattr(GgufFile, "read_into", checked)

    return forbid


def test_every_architecture_has_a_fixture():
    held = {contents(fixture(name))[0]["general.architecture"] for name in NAMES}
    assert held == {row.name for row in architectures().values()}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "unknown architecture 'mamba'.* gpt-oss.* llama.* qwen2"),
        ("general.architecture", "mamba", "give its original checkpoint"),
        ("general.architecture", None, "lacks general.architecture"),
        ("llama.embedding_length", None, "lacks llama.embedding_length"),
        ("llama.expert_count", None, "lacks llama.expert_count"),
        ("llama.block_count", 2**31, "llama.block_count is 2147483648"),
        ("llama.block_count", 0, "llama.block_count should be"),
        ("llama.block_count", 1, "nothing in the model takes 'blk.1"),
        ("llama.embedding_length", 2**31, "llama.embedding_length should be"),
        ("llama.attention.key_length", 2**31, "llama.attention.key_length should be"),
        ("llama.attention.head_count", [4, 2], "llama.attention.head_count should be"),
        ("llama.attention.head_count_kv", 3, "does not divide"),
        ("llama.attention.head_count_kv", 4, r"attn_k.weight has shape \[16, 32\]"),
        ("llama.feed_forward_length", 24, r"ffn_gate_exps.weight has shape \[4, 16, 32\]"),
        ("llama.expert_count", 2**31, "llama.expert_count should be"),
        ("llama.expert_used_count", 5, "llama.expert_used_count should be .* 1 to 4"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "rms_epsilon should be"),
        ("llama.rope.freq_base", "high", "llama.rope.freq_base should be"),
        ("llama.rope.dimension_count", 4, "llama.rope.dimension_count should be"),
        ("llama.rope.scaling.type", "cubic", "unknown rope scaling 'cubic'"),
        ("llama.rope.scaling.type", "longrope", "lacks the tensor rope_factors_short.weight"),
        ("tokenizer.ggml.eos_token_id", -2, "tokenizer.ggml.eos_token_id should be"),
    ],
)
def test_bad_metadata_is_named_at_once(key, value, message, tmp_path, no_weight_is_read):
    path = altered("mixtral", tmp_path / "a.gguf", {key: value})
    no_weight_is_read()
    with pytest.raises(GgufError, match=rf"a\.gguf: .*({message})"):
        mq.load_gguf(path, device="cpu")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "blk.1.ffn_up.weight",
            None,
            r"lacks blk.1.ffn_up.weight \(for model.layers.1.mlp.up_proj",
        ),
        ("token_embd.weight", None, "lacks the tensor token_embd.weight"),
        ("token_embd.weight", torch.ones(32), "token_embd.weight should be a matrix"),
        ("token_embd.weight", torch.ones(60, 32), "64 tokens, but token_embd.weight has 60 rows"),
        ("blk.1.attn_q_norm.weight", torch.ones(16), "nothing .* takes 'blk.1.attn_q_norm.weight'"),
        ("blk.1.ffn_up.weight", torch.ones(32, 24), r"ffn_up.weight has shape \[32, 24\].*24, 32"),
        ("output_norm.weight", torch.ones(32, dtype=torch.int32), "output_norm.weight is I32"),
        ("rope_freqs.weight", torch.ones(7), "rope_freqs.weight should be 8 floats"),
        ("rope_freqs.weight", torch.zeros(8), "rope_freqs.weight should hold positive"),
        ("rope_factors_long.weight", torch.ones(8), "together with rope_factors_long.weight"),
    ],
)
def test_a_bad_tensor_is_named_at_once(name, tensor, message, tmp_path, no_weight_is_read):
    if tensor is None:
        path = altered("llama3", tmp_path / "a.gguf", drop=[name])
    else:
        kind = gguf.GGMLQuantizationType["F32" if tensor.is_floating_point() else "I32"]
        path = altered("llama3", tmp_path / "a.gguf", add=[tensor_source(name, tensor, kind)])
    no_weight_is_read()
    with pytest.raises(GgufError, match=message):
        mq.load_gguf(path, device="cpu")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {}, "a gpt2 model cannot be saved as GGUF.* llama"),
        ("llama", {"hidden_act": "gelu"}, "implies hidden_act='silu', but this model has 'gelu'"),
        ("llama", rope({"rope_type": "dynamic", "factor": 2.0}), "'dynamic' rope scaling"),
        ("qwen3", rope(LONGROPE) | {"head_dim": 16}, "'longrope' rope scaling"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "a sliding window"),
        ("qwen2", {"head_dim": 16}, "implies head_dim=128"),
        ("qwen3_moe", {"norm_topk_prob": False}, "implies norm_topk_prob=True"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "implies mlp_only_layers"),
        ("gemma3_text", {"query_pre_attn_scalar": 7}, "implies query_pre_attn_scalar=256"),
        ("olmoe", {"num_key_value_heads": 4}, "implies num_key_value_heads=16"),
        ("olmoe", {"clip_qkv": 8.0}, "implies clip_qkv=None"),
    ],
)
def test_what_a_file_cannot_state_is_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        check_exportable(AutoConfig.for_model(kind, **settings))


@pytest.mark.parametrize("kind", architectures())
def test_every_field_of_a_config_is_stated_or_known_to_be_harmless(kind):
    row = architectures()[kind]
    config = AutoConfig.for_model(row.model_type)
    if row.model_type == "granitemoehybrid":
        config.position_embedding_type = "rope"
    if row.model_type in ("lfm2_moe", "nemotron_h"):
        # By default the first has none, and the second more kinds than a file can hold.
        config.layer_types = ["full_attention"]
    if kind == "qwen3_moe":
        config.norm_topk_prob = True
    watched = WatchedConfig(config)
    for trait in row.traits:
        trait.describe(watched, row.name)
    assert watched.unasked_fields() == []


def test_gemma3_27b_scales_its_queries_as_llama_cpp_assumes():
    sizes = {"hidden_size": 5376, "num_attention_heads": 32, "head_dim": 128}
    config = AutoConfig.for_model("gemma3_text", **sizes, num_hidden_layers=62)
    with pytest.raises(ValueError, match="implies query_pre_attn_scalar=168"):
        check_exportable(config)
    config.query_pre_attn_scalar = 168
    check_exportable(config)
