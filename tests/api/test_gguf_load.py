"""load_gguf, against the transformers models that the converter was given."""

import copy
import re
import warnings

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_metalq as mq
from tests.support.gguf_fixtures import (
    EXPECTED,
    IDS,
    NAMES,
    altered,
    contents,
    contents_that_load,
    error,
    fixture,
    logits_of,
    retyped,
    split,
    tensor_source,
    values_of,
)
from tests.support.models import decoded_twin
from tests.support.targets import DEVICES, parametrize

# The CPU rounds activations for block formats, so these are also checked as their float twins.
IN_BLOCKS = ["mistral", "gpt-oss"]
EXACT, ROUNDED = 1e-5, 3e-2


def load(path, **settings):
    return mq.load_gguf(path, **{"device": "cpu"} | settings)


def float_twin(model):
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    twin = AutoModelForCausalLM.from_config(config).eval()
    floats = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    twin.load_state_dict(floats, strict=False)
    return decoded_twin(twin, model)


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_the_source_models(name):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = load(fixture(name))
    assert not any(module.training for module in model.modules())
    if name in IN_BLOCKS:
        assert error(logits_of(model), EXPECTED[name]) < ROUNDED
        model = float_twin(model)
    assert error(logits_of(model), EXPECTED[name]) < EXACT


@pytest.mark.parametrize("name", NAMES)
def test_it_survives_save_pretrained(name, tmp_path):
    model = load(fixture(name))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path)), logits_of(model))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"granite"}))
def test_matrices_keep_their_size_and_routers_are_float(name):
    stored = [s.load() for s in contents_that_load(name)[1].values() if s.ggml_type != 0]
    parameters = dict(load(fixture(name)).named_parameters())
    packed = [p for p in parameters.values() if p.dtype == torch.uint8]
    assert sum(p.nbytes for p in packed) == sum(t.nbytes for t in stored if t.shape[0] > 1)
    assert all(
        p.is_floating_point()
        for k, p in parameters.items()
        if re.search(r"router|(mlp|expert)[._]gate\.", k)
    )


@parametrize("device", DEVICES)
def test_the_default_dtype_suits_the_device(device):
    model = load(fixture("mixtral"), device=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert model.dtype == (torch.float32 if device == "cpu" else torch.bfloat16)
    output = model.generate(IDS[:, :4].to(device), min_new_tokens=2, max_new_tokens=2)
    assert output.shape == (1, 6)


@pytest.mark.parametrize("name", ["gemma3", "llama"])
def test_a_16_bit_dtype_leaves_the_rotary_frequencies_in_float32(name):
    model = load(fixture(name), dtype=torch.float16)
    assert model(IDS).logits.dtype == torch.float16
    assert {buffer.dtype for buffer in model.model.rotary_emb.buffers()} == {torch.float32}
    assert error(logits_of(model), EXPECTED[name]) < 1e-2


def test_llama_with_experts_is_mixtral():
    assert type(load(fixture("mixtral"))).__name__ == "MixtralForCausalLM"


def test_llama_with_a_window_is_mistral(tmp_path):
    model = load(altered("llama3", tmp_path / "a.gguf", {"llama.attention.sliding_window": 8}))
    assert type(model).__name__ == "MistralForCausalLM"
    (short, long), expected = logits_of(model), EXPECTED["llama3"]
    assert error(short, expected[0]) < EXACT < 0.1 < error(long, expected[1])


def test_without_output_weight_one_packed_table_is_shared():
    tied, untied = load(fixture("llama")), load(fixture("llama3"))
    assert tied.lm_head.packed is tied.model.embed_tokens.packed
    assert not torch.equal(untied.lm_head.packed, untied.model.embed_tokens.packed)


@pytest.mark.parametrize(("name", "kind"), [("llama3", "llama3"), ("llama", "longrope")])
def test_rope_freqs_are_applied_through_the_config(name, kind, tmp_path):
    assert load(fixture(name)).config.rope_parameters["rope_type"] == kind
    unscaled = load(altered(name, tmp_path / "a.gguf", drop=["rope_freqs.weight"]))
    assert error(logits_of(unscaled), EXPECTED[name]) > 10 * EXACT


def test_gpt_oss_files_that_predate_the_truncate_key(tmp_path):
    path = altered("gpt-oss", tmp_path / "a.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert torch.equal(logits_of(load(path)), logits_of(load(fixture("gpt-oss"))))


def test_float32_experts_of_gpt_oss_are_transposed(tmp_path):
    experts = [n for n in contents(fixture("gpt-oss"))[1] if n.endswith("_exps.weight")]
    add = [retyped("gpt-oss", name, "f32") for name in experts]
    model = load(altered("gpt-oss", tmp_path / "a.gguf", add=add))
    assert error(logits_of(model), EXPECTED["gpt-oss"]) < EXACT


def test_gate_and_up_experts_in_one_tensor(tmp_path):
    parts = ["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"]
    both = torch.cat([values_of("qwen3moe", part) for part in parts], dim=1).half()
    add = [tensor_source("blk.1.ffn_gate_up_exps.weight", both, 1)]
    model = load(altered("qwen3moe", tmp_path / "a.gguf", add=add, drop=parts))
    assert error(logits_of(model), EXPECTED["qwen3moe"]) < EXACT


@pytest.mark.parametrize(
    ("gate", "up", "common"),
    [
        ("q5_0", "q4_1", "q8_0"),
        ("q8_0", "q4_0", "q8_0"),
        ("q4_0", "f16", "f16"),
        ("f32", "bf16", "bf16"),
        ("f32", "f32", "f16"),
    ],
)
def test_experts_in_different_types_are_converted_with_a_notice(gate, up, common, tmp_path):
    add = [
        retyped("mixtral", f"blk.0.ffn_{part}_exps.weight", format)
        for part, format in (("gate", gate), ("up", up))
    ]
    with pytest.warns(UserWarning, match=rf"blk.0.ffn_gate_exps.weight \({gate.upper()}.*{common}"):
        model = load(altered("mixtral", tmp_path / "a.gguf", add=add))
    first, second = (layer.mlp.experts for layer in model.model.layers)
    assert (first.formats["gate_up_proj"], second.formats["gate_up_proj"]) == (common, "f16")
    stored = [
        source.load() if format == "f32" else mq.dequantize(source.load(), format)
        for source, format in zip(add, (gate, up), strict=True)
    ]
    found = mq.dequantize(first.state_dict()["gate_up_proj"], common)
    assert error(found, torch.cat(stored, dim=1)) < 1e-2


def test_a_packed_router_is_decoded(tmp_path):
    router = retyped("mixtral", "blk.0.ffn_gate_inp.weight", "q8_0")
    model = load(altered("mixtral", tmp_path / "a.gguf", add=[router]))
    assert torch.equal(model.model.layers[0].mlp.gate.weight, mq.dequantize(router.load(), "q8_0"))


def test_the_shared_experts_gate_may_be_a_vector(tmp_path):
    name = "blk.0.ffn_gate_inp_shexp.weight"
    add = [tensor_source(name, values_of("qwen2moe", name).flatten())]
    model = load(altered("qwen2moe", tmp_path / "a.gguf", add=add))
    assert error(logits_of(model), EXPECTED["qwen2moe"]) < EXACT


def test_a_type_without_a_kernel_is_converted(tmp_path):
    ternary = gguf.GGMLQuantizationType.TQ2_0
    down = torch.randint(-1, 2, (32, 256)) / 4
    blocks = torch.from_numpy(gguf.quantize(down.numpy(), ternary))
    add = [
        tensor_source(f"blk.0.ffn_{part}.weight", torch.randn(256, 32)) for part in ("gate", "up")
    ]
    add += [tensor_source("blk.0.ffn_down.weight", blocks, ternary, down.shape)]
    path = altered("granite", tmp_path / "a.gguf", {"granite.feed_forward_length": 256}, add)
    with pytest.warns(UserWarning, match="no kernel reads TQ2_0"):
        layer = load(path).model.layers[0].mlp.down_proj
    assert torch.equal(mq.dequantize(layer.packed, "q2_0"), down)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("llama", ["</s>"]),
        ("gemma3", ["<eos>", "<end_of_turn>"]),
        ("phi3", ["<|endoftext|>", "</s>", "<|end|>"]),
        # Not <|end|>, which closes the reasoning before the answer.
        ("gpt-oss", ["<|return|>", "<|endoftext|>", "<|call|>"]),
    ],
)
def test_end_tokens(name, ends):
    ids = np.atleast_1d(load(fixture(name)).generation_config.eos_token_id).tolist()
    assert mq.load_gguf_tokenizer(fixture(name)).convert_ids_to_tokens(ids) == ends


def test_generation_stops_at_a_stated_end_of_turn(tmp_path):
    output = load(fixture("qwen2")).generate(IDS, max_new_tokens=4)[0, IDS.shape[1] :].tolist()
    path = altered("qwen2", tmp_path / "a.gguf", {"tokenizer.ggml.eot_token_id": output[0]})
    assert len(output) == 4
    assert load(path).generate(IDS, max_new_tokens=4)[0, IDS.shape[1] :].tolist() == output[:1]


def test_a_split_file_equals_the_whole_and_a_missing_shard_is_named(tmp_path):
    paths = split("granitemoe", tmp_path)
    assert torch.equal(logits_of(load(paths[0])), logits_of(load(fixture("granitemoe"))))
    paths[1].unlink()
    with pytest.raises(ValueError, match=paths[1].name):
        load(paths[0])


def test_every_shard_is_fetched_from_the_hub(tmp_path, monkeypatch):
    blobs = {
        f"Q4/{p.name}": p.rename(tmp_path / str(i)) for i, p in enumerate(split("qwen3", tmp_path))
    }
    (tmp_path / "Q4").mkdir()

    def download(repository, filename):
        assert repository == "owner/model-GGUF"
        # As in the Hub's cache: a link to a blob that has lost its name.
        if not (link := tmp_path / filename).exists():
            link.symlink_to(blobs[filename])
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    source = ("owner/model-GGUF", "Q4/model-00002-of-00003.gguf")
    assert error(logits_of(mq.load_gguf(*source, device="cpu")), EXPECTED["qwen3"]) < EXACT
    assert len(mq.load_gguf_tokenizer(*source)) == 64


def test_local_paths_never_reach_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("downloaded"))
    folder = fixture("qwen2").parent
    assert load(folder, filename="qwen2.gguf").config.model_type == "qwen2"
    with pytest.raises(ValueError, match=r"is a folder.*gemma3\.gguf"):
        load(folder)
    with pytest.raises(ValueError, match="is a file"):
        load(fixture("qwen2"), filename="other.gguf")
    with pytest.raises(FileNotFoundError, match="give `filename` too"):
        load("owner/model")
    for absent in (str(tmp_path / "absent"), "./absent", "../absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            load(absent, filename="model.gguf")


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_given_config_replaces_the_metadata(is_saved, tmp_path):
    sizes = load(fixture("llama3")).config.to_dict()
    names = ["hidden_size", "intermediate_size", "head_dim", "rms_norm_eps"]
    names += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    config = AutoConfig.for_model(
        "mistral", **{name: sizes[name] for name in names}, sliding_window=8, eos_token_id=7
    )
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    path = altered("llama3", tmp_path / "a.gguf", {"llama.block_count": None})

    model = load(path, config=str(tmp_path) if is_saved else config)
    (short, long), expected = logits_of(model), EXPECTED["llama3"]
    assert error(short, expected[0]) < EXACT < 0.1 < error(long, expected[1])
    assert model.generation_config.eos_token_id == [2, 7]
    assert "mxfp4" not in model.config.to_json_string()
    assert config.to_dict() == before


def test_sizes_that_transformers_refuses(tmp_path):
    path = altered("llama3", tmp_path / "a.gguf", {"llama.attention.head_count": 6})
    with pytest.raises(ValueError, match=r"transformers refuses .*attention heads \(6\)"):
        load(path)


def test_bad_arguments():
    with pytest.raises(ValueError, match="holds a qwen2 model, but the config is of llama"):
        load(fixture("qwen2"), config=AutoConfig.for_model("llama"))
    with pytest.raises(TypeError, match="config should be"):
        load(fixture("qwen2"), config={})
    with pytest.raises(TypeError, match="dtype"):
        load(fixture("qwen2"), dtype=torch.int8)
