"""The variants of the architectures that attend in every layer, in files and in llama.cpp."""

import copy
import warnings
from statistics import median

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import torch_metalq as mq
from tests.support.gguf_fixtures import (
    EXPECTED,
    IDS,
    YARN,
    altered,
    contents,
    error,
    fixture,
    logits_of,
    rope,
    tensor_source,
    values_of,
    with_keys,
)
from tests.support.llama_cpp_runs import llama_cpp_logits, perplexity
from tests.support.models import fill_repeatably, tiny_model
from tests.support.targets import DEVICES, parametrize

EXACT = 1e-5
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"vocab_size": 400, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
GEMMA4 |= {"sliding_window": 6, "global_head_dim": 32}
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 400}
ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
BESIDE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
BESIDE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}

ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED |= {"routed_scaling_factor": 1.5, "n_shared_experts": 2}
BY_GROUP = {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = ROUTED | {"kv_lora_rank": 96, "q_lora_rank": 32, "num_key_value_heads": 4}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24, "rms_norm_eps": 1e-6}
SCALED = {"rope_theta": 100.0, **YARN}
TWO_ROPES = {SLIDING: {"rope_type": "default", "rope_theta": 100.0}, FULL: SCALED}
SECTIONS = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
NO_PADDING = {"pad_token_id": None, "eos_token_id": 2, "bos_token_id": 1}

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
    "gemma2": (
        "gemma2",
        {"vocab_size": 400, "query_pre_attn_scalar": 16, "sliding_window": 6}
        | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
        "gemma2",
    ),
    "deepseek2": (
        "deepseek_v2",
        LATENT | {"q_lora_rank": None} | rope(YARN, mscale=0.707, mscale_all_dim=0.707),
        "deepseek2",
    ),
    "deepseek3": (
        "deepseek_v3",
        LATENT | BY_GROUP | rope(YARN, mscale=1.0, mscale_all_dim=1.0),
        "deepseek3",
    ),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | {"qk_nope_head_dim": 48}, "glm4"),
    "glm4": ("glm4", NO_PADDING, "glm4"),
    "glm4v": ("glm4", NO_PADDING | {"mrope_section": [2, 1, 1]}, "glm4"),
    "glm4moe": ("glm4_moe", ROUTED | BY_GROUP | {"attention_bias": True}, "glm4"),
    "mistral3": (
        "ministral3",
        rope(YARN, mscale=2.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.5),
        "mistral3",
    ),
    "smollm3": ("smollm3", NO_PADDING | {"num_hidden_layers": 5}, "smollm3"),
    "olmo2": ("olmo2", NO_PADDING, "olmo2"),
    "olmo3": (
        "olmo3",
        NO_PADDING
        | {"sliding_window": 6, "layer_types": [SLIDING, FULL], "rope_parameters": TWO_ROPES}
        | {"max_position_embeddings": 256},
        "olmo3",
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path, **settings):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        return mq.load_gguf(path, device="cpu", **settings)


def build(case):
    kind, settings, _ = MODELS[case]
    return calm(tiny_model(kind, **copy.deepcopy(settings)))


def text_for(vocabulary):
    return torch.randint(vocabulary, (160,), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def calm(model):
    """With gains near 1, under which rounding is not magnified."""
    fill_repeatably(model)
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(torch.linspace(0.7, 1.1, len(buffer)))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            # Gemma 4 leaves the scale of its scores to this norm.
            scales_scores = "q_norm" in name and "gemma4" in model.config.model_type
            parameter.pow_(0.1).mul_(len(parameter) ** -0.5 if scales_scores else 1)
        else:
            parameter.mul_(0.5)
    return model


def save(model, case, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture(MODELS[case][2])), path)
    return path


@pytest.mark.filterwarnings("ignore:.*(transposed|one direction)")
@pytest.mark.parametrize("format", ["q8_0", None])
@pytest.mark.parametrize("case", MODELS)
def test_an_exported_model_comes_back_and_has_its_perplexity_in_llama_cpp(case, format, path):
    model = build(case)
    ids = text_for(model.config.vocab_size)
    if format:
        mq.quantize_model(model, format)
    save(model, case, path)
    with torch.no_grad():
        ours, again = (
            each(ids[None]).logits[0] for each in (model, mq.load_gguf(path, device="cpu"))
        )
    theirs = llama_cpp_logits(path, ids, widen=False)
    if format:
        # Both round activations, which now and then gives a token other experts.
        is_encoded_again = hasattr(model.config, "kv_lora_rank")
        assert median(map(error, again, ours)) < (5e-2 if is_encoded_again else 1e-2)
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


def expansion_whole(drop):
    """As before llama.cpp kept the latent in its cache. A few files have it both ways."""
    names = [[f"blk.{layer}.attn_{part}_b.weight" for part in "kv"] for layer in range(2)]
    halves = [(values_of("deepseek3", k).mT, values_of("deepseek3", v)) for k, v in names]
    wholes = [torch.cat(pair, dim=1).flatten(0, 1) for pair in halves]
    return {
        "add": [tensor_source(f"blk.{n}.attn_kv_b.weight", w) for n, w in enumerate(wholes)],
        "drop": [name for pair in names for name in pair] if drop else [],
    }


OLDER_LATENT = {"attention.key_length_mla": None, "attention.value_length_mla": None}
OLDER_LATENT |= {"attention.key_length": 24, "attention.value_length": 8}
OLDER_LATENT |= {"attention.head_count_kv": 3}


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
        ("deepseek3", OLDER_LATENT, lambda: expansion_whole(drop=True)),
        ("deepseek3", {}, lambda: expansion_whole(drop=False)),
        ("deepseek3", {"expert_gating_func": None}, dict),
        ("glm4moe", {"expert_group_count": None, "expert_group_used_count": None}, dict),
        ("smollm3", {"attention.rope_pattern": None}, dict),
        ("olmo3", {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": None}, dict),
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
        ("gemma2", {"attention.sliding_window": None, "attn_logit_softcapping": None}, {}),
        ("deepseek3", {"expert_group_count": None, "expert_weights_scale": 0.0}, {}),
        ("deepseek3", {"expert_weights_norm": None}, {"drop": ["blk.1.exp_probs_b.bias"]}),
        ("deepseek3", {"rope.scaling.yarn_log_multiplier": 0.03}, {}),
        ("glm4v", {"rope.dimension_sections": None}, {}),
        ("mistral3", {"rope.scaling.attn_factor": 1.5}, {}),
        ("mistral3", {"rope.scaling.type": "none"}, {}),
        ("mistral3", {"attention.temperature_scale": None, "rope.scaling.type": "linear"}, {}),
        ("olmo3", {"rope.scaling.attn_factor": 1.5}, {}),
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
        ("gemma2", {"rope.freq_base_swa": 5.0}, {}, "rope.freq_base_swa is 5"),
        ("deepseek3", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("deepseek3", {"rope.scaling.type": "linear"}, {}, "scales this model's scores"),
        ("deepseek3", {"rope.dimension_count": 24}, {}, "less than a key's 24"),
        ("deepseek3", {"expert_gating_func": 3}, {}, "expert_gating_func is 3"),
        ("deepseek3", {"expert_group_count": 4}, {}, "expert_group_count should be"),
        ("deepseek3", {"expert_used_count": 5}, {}, "expert_used_count should be .* 1 to 4"),
        ("deepseek3", {}, {"drop": ["blk.0.attn_v_b.weight"]}, "lacks blk.0.attn_v_b.weight"),
        ("deepseek2", {"expert_weights_norm": True}, {}, "expert_weights_norm"),
        ("glm4moe", {"expert_gating_func": 1}, {}, "takes a sigmoid"),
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
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping=None"),
        ("deepseek3", {"rope_interleave": False}, "implies rope_interleave=True"),
        ("deepseek3", {"num_hidden_layers": 27}, "q_lora_rank=None"),
        ("deepseek3", rope(YARN), "mscale equal to its"),
        ("glm4moe", {"n_shared_experts": 0}, "n_shared_experts=0"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        (
            "olmo3",
            {
                "num_hidden_layers": 2,
                "hidden_size": 64,
                "rope_parameters": {SLIDING: SCALED, FULL: SCALED},
            },
            "no scaling",
        ),
    ],
)
def test_a_model_that_no_file_can_state_is_refused(case, changes, message, path):
    model = build(case)
    model.config = type(model.config)(**copy.deepcopy(HEADS | MODELS[case][1] | changes))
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


def test_a_packed_expansion_is_converted_only_where_it_is_transposed(path):
    model = build("deepseek3")
    mq.quantize_model(model, "q4_0")
    with pytest.warns(UserWarning, match="transposed, .*kv_b_proj"):
        tensors = contents(save(model, "deepseek3", path))[1]
    own = model.model.layers[0].self_attn.kv_b_proj.packed.view(4, 32 + 24, -1)
    assert torch.equal(tensors["blk.0.attn_v_b.weight"].load(), own[:, 32:])
    assert tensors["blk.0.attn_k_b.weight"].ggml_type == mq.FORMATS["q8_0"].ggml_type
    with pytest.warns(UserWarning, match=r"attn_k_b.weight \(Q8_0\) .* to q8_0"):
        loaded = mq.load_gguf(path, device="cpu")
    found, expected = (m.model.layers[0].self_attn.kv_b_proj for m in (loaded, model))
    values = [mq.dequantize(layer.packed, layer.format) for layer in (found, expected)]
    assert error(*values) < 1e-2


def test_an_older_files_expansion_stays_as_it_is_packed(path):
    tensors = expansion_whole(drop=True)
    first = tensors["add"][0]
    packed, kind = mq.quantize(first.load(), "q4_0"), mq.FORMATS["q4_0"].ggml_type
    tensors["add"][0] = tensor_source(first.name, packed, kind, first.shape)
    model = load(with_keys("deepseek3", path, OLDER_LATENT, **tensors))
    assert torch.equal(model.model.layers[0].self_attn.kv_b_proj.packed, packed)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        *(("deepseek2", "deepseek_v2"), ("deepseek3", "deepseek_v3")),
        *(("glm4-moe-lite", "glm4_moe_lite"), ("olmo2", "olmo2"), ("olmo3", "olmo3")),
        *(("qwen3vl", "qwen3"), ("qwen3vlmoe", "qwen3_moe"), ("gemma4", "gemma4_text")),
        *(("gemma2", "gemma2"), ("glm4v", "glm4")),
    ],
)
def test_the_model_that_a_file_becomes_takes_its_own_config_back(name, model_type):
    config = load(fixture(name)).config
    assert config.model_type == model_type
    assert error(logits_of(load(fixture(name), config=config)), EXPECTED[name]) < EXACT


@parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe", "deepseek3"])
def test_on_any_device(name, device):
    model = mq.load_gguf(fixture(name), device=device, dtype=torch.float32)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    # A GPU's tiled product may round its operands to 16 bits.
    assert error(logits_of(model), EXPECTED[name]) < (EXACT if device == "cpu" else 2e-2)


def with_a_tower(kind):
    sizes = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    pixtral = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}
    text, tower = {
        "qwen3_vl": (rope(SECTIONS), TOWER),
        "qwen3_vl_moe": (
            rope(SECTIONS) | {"num_experts": 5, "moe_intermediate_size": 32},
            TOWER,
        ),
        "mistral3": (
            {"model_type": "ministral3"},
            pixtral | {"hidden_size": 32, "intermediate_size": 32},
        ),
        "gemma4": (
            GEMMA4 | PER_LAYER,
            {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        ),
    }[kind]
    config = AutoConfig.for_model(kind, text_config=sizes | text, vision_config=tower)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("qwen3_vl", "qwen3vl"), ("qwen3_vl_moe", "qwen3vlmoe")),
        *(("mistral3", "mistral3"), ("gemma4", "gemma4")),
    ],
)
def test_a_model_that_takes_images_is_saved_as_its_text_model(kind, name, path):
    model, ids = calm(with_a_tower(kind)), text_for(400)
    with pytest.warns(UserWarning, match="text model alone, so it lacks .*vis"):
        mq.save_gguf(model, mq.load_gguf_tokenizer(fixture(name)), path)
    keys = contents(path)[0]
    assert keys["general.architecture"] == name
    assert keys.get(f"{name}.n_deepstack_layers") == (1 if "qwen" in name else None)
    with torch.no_grad():
        ours = model(ids[None]).logits[0]
        for config in (None, model.config):
            assert error(load(path, config=config)(ids[None]).logits[0], ours) < EXACT
    theirs = llama_cpp_logits(path, ids)
    assert error(theirs, ours) < (5e-3 if "gemma" in kind else 1e-4)
    assert perplexity(theirs, ids) == pytest.approx(perplexity(ours, ids), rel=0.01)


def test_gemma2_has_no_place_for_a_head_of_its_own(path):
    model = build("gemma2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(ValueError, match="no place for lm_head"):
        save(model, "gemma2", path)
