"""The variants of the architectures that attend in every layer, in files and in llama.cpp."""

import warnings
from statistics import median

import pytest
import torch

import torch_metalq as mq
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
from tests.support.models import fill_repeatably, tiny_model

EXACT = 1e-5
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"vocab_size": 400, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
GEMMA4 |= {"sliding_window": 6, "global_head_dim": 32}
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 400}
ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
BESIDE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
BESIDE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}

# The model's type, its settings, and the fixture whose tokenizer it gets.
MODELS = {
    "gemma4": (
        "gemma4_text",
        GEMMA4 | PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "gemma4",
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4 | ONE_GLOBAL_HEAD | BESIDE | {"global_head_dim": 512},
        "gemma4",
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | ONE_GLOBAL_HEAD, "gemma4"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path, **settings):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        return mq.load_gguf(path, device="cpu", **settings)


@torch.no_grad()
def build(case, **changes):
    """With gains near 1, under which rounding is not magnified."""
    kind, settings, _ = MODELS[case]
    model = fill_repeatably(tiny_model(kind, **settings | changes))
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(torch.linspace(0.7, 1.1, len(buffer)))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            # Gemma 4 leaves the scale of its scores to this norm.
            scales_scores = "q_norm" in name and "gemma4" in kind
            parameter.pow_(0.1).mul_(len(parameter) ** -0.5 if scales_scores else 1)
        else:
            parameter.mul_(0.5)
    return model


def save(model, case, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture(MODELS[case][2])), path)
    return path


@pytest.mark.parametrize("format", ["q8_0", None])
@pytest.mark.parametrize("case", MODELS)
def test_an_exported_model_comes_back_and_has_its_perplexity_in_llama_cpp(case, format, path):
    model = build(case)
    ids = torch.randint(model.config.vocab_size, (160,), generator=torch.Generator().manual_seed(0))
    if format:
        mq.quantize_model(model, format)
    save(model, case, path)
    with torch.no_grad():
        ours, again = (each(ids[None]).logits[0] for each in (model, load(path)))
    theirs = llama_cpp_logits(path, ids, widen=False)
    if format:
        # Both round activations, which now and then gives a token other experts.
        assert median(map(error, again, ours)) < 1e-2
        assert median(map(error, theirs, ours)) < 5e-2
    else:
        assert error(again, ours) < EXACT
        # Its GELU is a float16 table, which can do the same.
        assert median(map(error, theirs, ours)) < (5e-3 if "gemma" in case else 1e-4)
    assert perplexity(theirs, ids) == pytest.approx(perplexity(ours, ids), rel=0.01)


def joined(name, layer, parts):
    """What the converter's --fuse-qkv makes of a layer."""
    names = [f"blk.{layer}.attn_{part}.weight" for part in parts]
    whole = torch.cat([values_of(name, each) for each in names])
    return {"add": [tensor_source(f"blk.{layer}.attn_qkv.weight", whole)], "drop": names}


def experts_apart():
    name = "blk.1.ffn_gate_up_exps.weight"
    halves = zip(("gate", "up"), values_of("gemma4-moe", name).bfloat16().chunk(2, 1), strict=True)
    kind = mq.FORMATS["bf16"].ggml_type
    parts = [tensor_source(name.replace("gate_up", p), t.contiguous(), kind) for p, t in halves]
    return {"add": parts, "drop": [name]}


def unused_keys_and_values():
    shapes = {"k": (32, 24), "v": (32, 24), "k_norm": (16,)}
    return {
        "add": [tensor_source(f"blk.3.attn_{n}.weight", torch.ones(s)) for n, s in shapes.items()]
    }


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("gemma4", {}, lambda: joined("gemma4", 1, "qkv")),
        ("gemma4", {}, unused_keys_and_values),
        ("gemma4", {"attention.head_count_kv": [2] * 4, "expert_count": 0}, dict),
        ("gemma4-moe", {"attention.shared_kv_layers": None}, experts_apart),
    ],
)
def test_another_way_to_hold_the_same_model(name, keys, tensors, path):
    model = load(with_keys(name, path, keys, **tensors()))
    assert error(logits_of(model), EXPECTED[name]) < EXACT


def rope_factors(*values):
    return {"add": [tensor_source("rope_freqs.weight", torch.tensor(values))]}


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("gemma4", {}, {"drop": ["blk.2.layer_output_scale.weight"]}),
        ("gemma4-moe", {}, {"drop": ["blk.1.ffn_down_exps.scale"]}),
        ("gemma4", {}, rope_factors(*[3.0] * 5, *[1e30] * 3)),
        ("gemma4", {"rope.scaling.type": "linear", "rope.scaling.factor": 3.0}, {}),
    ],
)
def test_what_changes_the_maths_does_so_as_in_llama_cpp(name, keys, tensors, path):
    model = load(with_keys(name, path, keys, **tensors))
    logits = logits_of(model)[1, -1]
    assert error(logits, EXPECTED[name][1, -1]) > 1e-2
    assert error(logits, llama_cpp_logits(path, IDS[0])[-1]) < 5e-3
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture(name)), path)
    assert error(logits_of(load(path))[1, -1], logits) < EXACT


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("gemma4", {"attention.shared_kv_layers": 1}, {}, "follow a sliding and then a full"),
        ("gemma4", {"attention.sliding_window_pattern": [True] * 4}, {}, "end with a full one"),
        ("gemma4", {"attention.head_count_kv": [2, 2, 1, 2]}, {}, "same for layers of one kind"),
        ("gemma4", {"attention.head_count_kv": [2, 0, 2, 0]}, {}, "head_count_kv should be"),
        ("gemma4", {"feed_forward_length": [40, 80, 80, 80]}, {}, "may only double"),
        ("gemma4", {"rope.dimension_count_swa": 4}, {}, "rope.dimension_count_swa is 4"),
        ("gemma4", {"rope.scaling.attn_factor": 2.0}, {}, "no attn_factor"),
        ("gemma4", {}, rope_factors(1.0, *[2.0] * 7), "repeats one factor"),
        ("gemma4", {}, {"drop": ["rope_freqs.weight"]}, "lacks the tensor rope_freqs"),
        ("gemma4", {}, {"drop": ["blk.0.attn_k.weight"]}, "lacks blk.0.attn_k.weight"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(name, keys, tensors, message, path):
    with pytest.raises(ValueError, match=message):
        load(with_keys(name, path, keys, **tensors))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gemma4", {"num_kv_shared_layers": 1}, "follow a sliding and then a full"),
        ("gemma4", {"vocab_size_per_layer_input": 64}, "implies vocab_size_per_layer_input=400"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4", {"per_layer_config": {1: {"rms_norm_eps": 0.1}}}, "per_layer_config of rms"),
    ],
)
def test_a_model_that_no_file_can_state_is_refused(case, changes, message, path):
    model = build(case)
    model.config = type(model.config)(**MODELS[case][1] | changes)
    with pytest.raises(ValueError, match=message):
        save(model, case, path)


def test_gemma4s_tokenizer_is_written_as_the_converter_wrote_it_and_always_adds_bos(path):
    theirs, ours = (
        contents(fixture("gemma4"))[0],
        contents(save(build("gemma4"), "gemma4", path))[0],
    )
    for key in ("model", "tokens", "merges", "add_space_prefix", "add_bos_token"):
        assert ours[f"tokenizer.ggml.{key}"] == theirs[f"tokenizer.ggml.{key}"]
    early = altered("gemma4", path, {"tokenizer.ggml.add_bos_token": False})
    assert mq.load_gguf_tokenizer(early).tokenize("", add_special_tokens=True) == ["<bos>"]
