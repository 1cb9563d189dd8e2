"""A key, a tensor or a config field that changes the maths is honoured, or else it is named."""

import dataclasses
import math
import warnings

import gguf
import pytest
import torch
from transformers import LlamaConfig

import torch_metalq as mq
from tests.support.gguf_files import Q2_0, by_hand, entry
from tests.support.gguf_fixtures import (
    EXPECTED,
    IDS,
    NAMES,
    YARN,
    altered,
    contents,
    error,
    fixture,
    logits_of,
    retyped,
    rope,
    tensor_source,
    values_of,
    with_keys,
)
from tests.support.llama_cpp_runs import llama_cpp_logits
from tests.support.models import fill_repeatably, tiny_model

EXACT = 1e-5


def load(path, **settings):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        return mq.load_gguf(path, device="cpu", **settings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def tokenizer():
    return mq.load_gguf_tokenizer(fixture("qwen3"))


def assert_llama_cpp_agrees(model, path):
    # Its GELU is a float16 table.
    bound = 5e-3 if model.config.model_type.startswith("gemma") else 1e-4
    assert error(logits_of(model)[1, -1], llama_cpp_logits(path, IDS[0])[-1]) < bound


def biases(rows, *stems):
    random = torch.Generator().manual_seed(0)
    return [tensor_source(f"blk.1.{s}.bias", torch.randn(rows, generator=random)) for s in stems]


MAGNITUDE = {"rope.scaling.attn_factor": 1.5}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 3.0}
PHI_FACTORS = ["rope_factors_short.weight", "rope_factors_long.weight"]


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("llama3", {"attention.causal": False}, {}),
        ("qwen2moe", {"attention.causal": False}, {}),
        ("mixtral", MAGNITUDE, {}),
        ("llama3", MAGNITUDE, {}),
        ("qwen3moe", MAGNITUDE | LINEAR, {}),
        ("qwen2", MAGNITUDE, {}),
        ("gemma3", MAGNITUDE, {}),
        ("gemma3", {"attention.sliding_window_pattern": [1, 0, 0, 1, 0, 1, 0]}, {}),
        ("phi3", LINEAR | {"attention.sliding_window": 0}, {"drop": PHI_FACTORS}),
        ("granite", {"residual_scale": 0.0, "attention.scale": 0.0, "embedding_scale": 0.0}, {}),
        ("qwen2", {"rope.scaling.original_context_length": 0}, {}),
        ("llama3", {}, {"add": biases(64, "attn_q") + biases(32, "attn_v", "ffn_down")}),
        ("qwen3moe", {}, {"add": biases(32, "attn_q")}),
        ("olmoe", {}, {"add": biases(32, "attn_v")}),
        ("qwen2", {}, {"drop": ["blk.0.attn_q.bias", "blk.1.attn_v.bias"]}),
    ],
)
def test_what_changes_the_maths_does_so_as_in_llama_cpp(name, keys, tensors, path):
    model = load(with_keys(name, path, keys, **tensors))
    assert error(logits_of(model)[1, -1], EXPECTED[name][1, -1]) > 1e-2
    assert_llama_cpp_agrees(model, path)


GRANITE_4 = {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 24}
GRANITE_4 |= {"ssm.state_size": 8, "rope.scaling.finetuned": True, "attention.head_count_kv": [2]}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in sorted(set(NAMES) - {"qwen3", "mistral", "gpt-oss"})),
        ("granite", GRANITE_4),
        ("mixtral", {"attention.head_count": [4, 4], "attention.head_count_kv": [2, 2]}),
        ("mixtral", {"expert_used_count": [2, 2], "feed_forward_length": [16, 16]}),
        ("qwen3moe", {"expert_feed_forward_length": [16, 16], "feed_forward_length": 4096}),
        ("qwen3moe", {"expert_feed_forward_length": None, "feed_forward_length": None}),
        ("qwen2moe", {"expert_feed_forward_length": 0, "expert_shared_feed_forward_length": None}),
        ("llama3", {"attention.key_length": None, "attention.value_length": None}),
        ("llama3", {"block_count": 3, "nextn_predict_layers": 1}),
        ("olmoe", {"attention.head_count_kv": None, "attention.causal": True, "pooling_type": 3}),
        ("olmoe", {"rope.scaling.factor": 0.0, "rope.scale_linear": 4.0}),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 1 + 0.1 * math.log(4)}),
    ],
)
def test_another_way_to_state_the_same_model(name, keys, path):
    assert error(logits_of(load(with_keys(name, path, keys))), EXPECTED[name]) < EXACT


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("mixtral", "expert_group_count", 2),
        ("mixtral", "expert_used_count", [2, 1]),
        ("mixtral", "attention.head_count_kv", [2]),
        ("llama3", "attention.value_length", 8),
        ("gemma3", "attention.causal", False),
        ("gemma3", "rope.dimension_count_swa", 6),
        ("gpt-oss", "rope.freq_base_swa", 10.0),
        ("phi3", "rope.scaling.type", "yarn"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(name, key, value, path):
    with pytest.raises(ValueError, match=key):
        load(with_keys(name, path, {key: value}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama3", "prism.hadamard.version", 1),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("mixtral", "llama.expert_group_count", 2),
    ],
)
def test_a_given_config_does_not_hide_what_it_cannot_state(name, key, value, path):
    with pytest.raises(ValueError, match=key):
        load(altered(name, path, {key: value}), config=load(fixture(name)).config)


@pytest.mark.parametrize(
    "key", ["attention.scale", "attention.sliding_window", "rope.scaling.yarn_ext_factor", "new"]
)
def test_a_key_that_nothing_reads_is_named(key, path):
    with pytest.warns(RuntimeWarning, match=f"qwen2.{key}"):
        model = mq.load_gguf(with_keys("qwen2", path, {key: 4}), device="cpu")
    assert error(logits_of(model), EXPECTED["qwen2"]) < EXACT


@pytest.mark.parametrize(("stated", "scale"), [(0.878, 1 + 0.1 * math.log(4)), (1, 1), (1.3, 1.3)])
def test_the_ambiguous_yarn_factor_is_named(stated, scale, path):
    with_keys("qwen2", path, {"rope.scaling.yarn_attn_factor": stated})
    with pytest.warns(RuntimeWarning, match="qwen2.rope.scaling.yarn_attn_factor"):
        model = mq.load_gguf(path, device="cpu")
    assert model.model.rotary_emb.attention_scaling == pytest.approx(scale)
    assert torch.equal(logits_of(load(path, config=model.config)), logits_of(model))


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", ["weight", "bias"]),
        ("qwen2", ["weight"]),
        ("mistral", ["weight"]),
        ("gemma3", ["weight"]),
        ("gpt-oss", ["weight", "bias"]),
    ],
)
def test_queries_keys_and_values_in_one_tensor(name, kinds, path):
    held, add, drop = contents(fixture(name))[1], [], []
    for kind in kinds:
        parts = [held[f"blk.1.attn_{part}.{kind}"] for part in "qkv"]
        joined = torch.cat([part.load() for part in parts])
        shape = (len(joined), *parts[0].shape[1:])
        add.append(tensor_source(f"blk.1.attn_qkv.{kind}", joined, parts[0].ggml_type, shape))
        drop += [part.name for part in parts]
    found = load(altered(name, path, add=add, drop=drop)).state_dict()
    torch.testing.assert_close(found, load(fixture(name)).state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"nothing in the model takes 'blk\.1\.attn_qkv"):
        load(altered(name, path, add=add))


def test_phi_with_queries_keys_and_values_apart(path):
    joined = "blk.1.attn_qkv.weight"
    parts = zip("qkv", values_of("phi3", joined).half().split([32, 16, 16]), strict=True)
    add = [tensor_source(f"blk.1.attn_{part}.weight", rows, 1) for part, rows in parts]
    model = load(altered("phi3", path, add=add, drop=[joined]))
    assert error(logits_of(model), EXPECTED["phi3"]) < EXACT


def test_layers_that_predict_further_tokens_are_skipped(path):
    names = ("blk.2.nextn.eh_proj.weight", "blk.2.attn_q.weight", "blk.3.attn_q.weight")
    *drafting, stray = (tensor_source(name, torch.ones(4, 32)) for name in names)
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    model = load(with_keys("llama3", path, keys, add=drafting))
    assert error(logits_of(model), EXPECTED["llama3"]) < EXACT
    with pytest.raises(ValueError, match=r"nothing in the model takes 'blk\.3\.attn_q\.weight'$"):
        load(with_keys("llama3", path, keys, add=[*drafting, stray]))


def test_a_bias_that_llama_cpp_needs_is_not_made_up(path):
    with pytest.raises(ValueError, match=r"lacks blk\.0\.attn_output\.bias"):
        load(altered("gpt-oss", path, drop=["blk.0.attn_output.bias"]))


def test_a_ranking_head_is_left_out_with_a_notice(path):
    altered("qwen3moe", path, add=[tensor_source("cls.output.weight", torch.ones(2, 32))])
    with pytest.warns(UserWarning, match="without cls.output.weight"):
        model = mq.load_gguf(path, device="cpu")
    assert error(logits_of(model), EXPECTED["qwen3moe"]) < EXACT


def test_a_tensor_for_each_expert_is_named_as_the_cause(path):
    stacks = [name for name in contents(fixture("mixtral"))[1] if "_exps" in name]
    add = [
        tensor_source(name.replace("_exps", f".{index}"), expert)
        for name in stacks
        for index, expert in enumerate(retyped("mixtral", name, "f32").load())
    ]
    with pytest.raises(ValueError, match=r"a tensor for each expert.*convert the model again"):
        load(altered("mixtral", path, add=add, drop=stacks))


@pytest.mark.parametrize("count", [1, 2])
def test_type_42_in_blocks_of_128_is_named_as_the_cause(count, path):
    nbytes = 32 * 2 * 34
    entries = [entry(b"t%d" % i, (256, 32), Q2_0, i * nbytes) for i in range(count)]
    path.write_bytes(by_hand(entries=entries, data=bytes(count * nbytes)))
    with pytest.raises(ValueError, match="'t0' has type 42 in blocks of 128"):
        load(path)


def test_bidirectional_attention_is_saved_and_outlives_a_given_config(tokenizer, path):
    model = fill_repeatably(tiny_model("qwen3", is_causal=False))
    mq.save_gguf(model, tokenizer, path)
    assert gguf.GGUFReader(path).fields["qwen3.attention.causal"].contents() is False
    for config in (None, tiny_model("qwen3").config):
        assert error(logits_of(load(path, config=config)), logits_of(model)) < EXACT


def test_granites_shared_expert(tokenizer, path):
    sizes = {"vocab_size": 64, "num_local_experts": 4, "shared_intermediate_size": 32}
    model = fill_repeatably(tiny_model("granitemoeshared", **sizes, attention_multiplier=0.1))
    mq.save_gguf(model, tokenizer, path)
    assert error(logits_of(load(path)), logits_of(model)) < EXACT
    mq.quantize_model(model, "q8_0")
    mq.save_gguf(model, tokenizer, packed := path.with_stem("packed"))
    assert torch.equal(logits_of(load(packed)), logits_of(model))
    assert_llama_cpp_agrees(load(path), path)


def test_suppressed_tokens_are_never_chosen_and_are_saved(tokenizer, path):
    first = load(fixture("qwen2")).generate(IDS, max_new_tokens=1)[0, -1].item()
    model = load(altered("qwen2", path, {"tokenizer.ggml.suppress_tokens": [first, 10**6]}))
    assert model.generate(IDS, max_new_tokens=1)[0, -1] != first
    mq.save_gguf(model, tokenizer, path)
    assert load(path).generation_config.suppress_tokens == [first]


GEMMA_YARN = {
    "full_attention": rope(YARN, attention_factor=2.0)["rope_parameters"],
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mistral", {"is_causal": False}, "is_causal=False together with a sliding window"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier=0.0"),
        ("llama", {"per_layer_config": {1: {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("qwen2", {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2}, "window"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        (
            "gemma3_text",
            {"query_pre_attn_scalar": 16, "rope_parameters": GEMMA_YARN},
            "attention_f",
        ),
    ],
)
def test_a_field_that_no_file_can_state_is_refused(kind, settings, message, tokenizer, path):
    model = tiny_model(kind)
    model.config.update(settings)
    with pytest.raises(ValueError, match=message):
        mq.save_gguf(model, tokenizer, path)


def test_a_field_that_a_later_config_class_adds_must_have_its_default(tokenizer, path):
    @dataclasses.dataclass(kw_only=True, repr=False)
    class Later(LlamaConfig):
        query_gain: float = 1.0

    model = tiny_model()
    model.config.__class__ = Later
    model.config.query_gain = 2.0
    with pytest.raises(ValueError, match=r"cannot state query_gain=2\.0"):
        mq.save_gguf(model, tokenizer, path)


def test_a_window_that_only_the_cache_obeys_is_named(tokenizer, path):
    with pytest.warns(RuntimeWarning, match="cannot state sliding_window=4"):
        mq.save_gguf(tiny_model(sliding_window=4), tokenizer, path)
