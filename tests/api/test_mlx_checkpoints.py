"""Folders that mlx-lm quantized, against MLX's own decoding and logits."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import torch_metalq as mq
from tests.support.command import run
from tests.support.hub import put_in_hub_cache
from tests.support.mlx_folders import (
    convert,
    edit_config,
    edit_tensors,
    mlx_logits,
    mlx_weights,
    save_family,
)
from tests.support.models import SMOLLM2
from tests.support.references import relative_error
from tests.support.targets import DEVICES

may_round = pytest.mark.filterwarnings("ignore:no format holds")

IDS = torch.tensor([[5, 17, 100, 42]])
UP = "model.layers.1.mlp.up_proj"
EXACT = """afmoe cohere cohere2 dots1 ernie4_5 exaone4 falcon_mamba gemma2 gemma3 gemma3_text gemma4
    gemma4_text gemma4_unified glm4 glm4_moe gpt_oss granitemoehybrid granitemoehybrid/dense helium
    hunyuan_v1_dense lfm2 lfm2_moe llama llama4 mamba mamba2 minimax_m2 ministral3 mistral mistral3
    mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5
    qwen3_5_moe qwen3_moe qwen3_next seed_oss smollm3 stablelm"""
BOUNDS = {
    **dict.fromkeys(EXACT.split(), 2e-5),
    # The two libraries' activations differ a little.
    **dict.fromkeys(["apertus", "gemma", "starcoder2"], 1e-3),
    # Some matrices are rounded to q8_0: one that expands a latent, or those that have 8 bits.
    **dict.fromkeys(
        ["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "granite", "granitemoe"], 2e-2
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": True}
    return save_family("llama", tmp_path_factory.mktemp("float"), **sizes)


@pytest.fixture(scope="module")
def converted(source):
    return convert(source, source / "mlx")


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def load(folder, **settings):
    return mq.load(folder, device="cpu", **settings)[0]


def decoded_logits(model):
    """Our CPU kernels round their activations, which would hide a small fault."""
    # In transformers 5.17, only this caps Gemma 2's scores.
    model.set_attn_implementation("eager")
    with torch.no_grad():
        return model.dequantize()(IDS).logits


def errors_and_formats(model, folder):
    for name, expected in mlx_weights(folder):
        layer = model.get_submodule(name)
        yield relative_error(mq.dequantize(layer.packed, layer.format), expected), layer.format


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({"q_bits": 2, "q_group_size": 32}, "q4_1"),
        ({"q_bits": 3, "q_group_size": 64}, "q4_1"),
        ({"q_bits": 4, "q_group_size": 128}, "q4_1"),
        ({"q_bits": 5, "q_group_size": 64}, "q5_1"),
        ({"q_mode": "mxfp4"}, "mxfp4"),
        ({"q_mode": "nvfp4"}, "nvfp4_scaled"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:no format holds")
def test_weights_equal_mlxs_own(source, tmp_path, settings, format):
    folder = convert(source, tmp_path / "mlx", **settings)
    model = load(folder)
    assert set(errors_and_formats(model, folder)) == {(0, format)}
    assert model.lm_head.packed is model.model.embed_tokens.packed


@pytest.mark.parametrize("settings", [{"q_bits": 6}, {"q_bits": 8}, {"q_mode": "mxfp8"}], ids=str)
def test_rounding_is_told_once_with_its_error(source, tmp_path, settings):
    folder = convert(source, tmp_path / "mlx", **settings)
    with pytest.warns(UserWarning, match="15 of this MLX checkpoint's .* to q8_0") as heard:
        model = load(folder)
    [message] = [str(each.message) for each in heard if "MLX" in str(each.message)]
    worst = max(error for error, _ in errors_and_formats(model, folder))
    assert worst < 0.007
    assert float(re.search(r"([\d.]+)%", message)[1]) == pytest.approx(100 * worst, abs=0.01)


def test_each_layer_keeps_its_own_bits(source, tmp_path):
    def choose(name, *_):
        return {"bits": 5, "group_size": 32} if name == UP else "q_proj" not in name

    folder = convert(source, tmp_path / "mlx", quant_predicate=choose)
    model = load(folder)
    assert set(errors_and_formats(model, folder)) == {(0, "q4_1"), (0, "q5_1")}
    assert model.model.layers[0].self_attn.q_proj.format == "bf16"
    assert relative_error(decoded_logits(model), mlx_logits(folder, IDS)) < 2e-5


@may_round
@pytest.mark.parametrize("family", BOUNDS)
def test_logits_equal_mlx_lms(family, tmp_path):
    folder = convert(save_family(family, tmp_path), tmp_path / "mlx", q_group_size=32, q_bits=5)
    model = load(folder)
    assert "q5_1" in model.config.quantization_config.to_dict()["formats"].values()
    assert relative_error(decoded_logits(model), mlx_logits(folder, IDS)) < BOUNDS[family]


def test_experts_keep_their_nvfp4_global_scales(tmp_path):
    def choose(name, *_):
        return "switch_mlp" in name and {
            "mode": "nvfp4",
            "bits": 4,
            "group_size": 16,
            "global_scale": True,
        }

    source = save_family("qwen3_moe", tmp_path, moe_intermediate_size=64)
    folder = convert(source, tmp_path / "mlx", q_mode="nvfp4", quant_predicate=choose)
    assert any(key.endswith("global_scale") for key in load_file(folder / "model.safetensors"))
    experts = load(folder).dequantize().model.layers[0].mlp.experts
    expected = dict(mlx_weights(folder))["model.layers.0.mlp.switch_mlp.up_proj"]
    assert relative_error(experts.gate_up_proj[:, 64:], expected) < 1e-6


def test_a_head_that_was_quantized_apart_is_not_tied(tmp_path):
    """As in mlx-community's Gemma 3."""
    source = save_family("gemma3_text", tmp_path, tie_word_embeddings=False)
    folder = convert(source, tmp_path / "mlx", q_group_size=32)
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    load(folder).save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    assert relative_error(decoded_logits(saved), mlx_logits(folder, IDS)) < 2e-5


@may_round
@pytest.mark.parametrize("device", DEVICES)
def test_a_hybrid_with_experts_is_recorded_and_saved(tmp_path, device):
    folder = convert(save_family("qwen3_5_moe", tmp_path), tmp_path / "mlx", q_group_size=32)
    model, _ = mq.load(folder, device=device, dtype=torch.float32)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    tokens = model.generate(IDS.to(device), **settings)
    assert mq.explain(model).recorded
    model.save_pretrained(tmp_path / "saved")
    assert "quantization" not in json.loads((tmp_path / "saved/config.json").read_text())
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)
    assert torch.equal(again.generate(IDS.to(device), **settings), tokens)


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_from_pretrained_takes_it_once_transformers_does_not_see_the_method(folder):
    expected = load(folder)
    settings = {"quantization_config": mq.MetalQConfig(), "dtype": torch.float32}
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    assert_same_weights(
        AutoModelForCausalLM.from_pretrained(folder, config=config, **settings), expected
    )
    # As earlier releases of mlx-lm wrote it.
    edit_config(folder, lambda config: config.pop("quantization_config"))
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder, **settings), expected)
    with pytest.raises(ValueError, match="already quantised"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=mq.MetalQConfig("q4_0"))


def test_a_config_need_not_state_a_dtype(folder):
    edit_config(
        folder, lambda config: [config.pop(key) for key in ("dtype", "quantization_config")]
    )
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=mq.MetalQConfig())
    assert model.dtype == torch.bfloat16


def test_shards_are_found_despite_the_float_models_index(folder, converted, tmp_path, monkeypatch):
    """mlx-vlm has published many such folders."""
    tensors = list(load_file(converted / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for shard in (0, 1):
        save_file(dict(tensors[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")
    index = {"metadata": {}, "weight_map": {f"{UP}.weight": "model-00001-of-00005.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    put_in_hub_cache(monkeypatch, tmp_path / "hub", "o/m-4bit", folder)
    assert_same_weights(load("o/m-4bit"), load(converted))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (f"{UP}.biases", None),
        (f"{UP}.scales", None),
        (f"{UP}.weight", None),
        ("model.norm.weight", None),
        (f"{UP}.scales", lambda scales: scales[:-1]),
        (f"{UP}.biases", lambda offsets: offsets[:, :1]),
        (f"{UP}.weight", lambda words: words[:, :-1]),
        ("model.norm.weight", lambda weight: weight[1:]),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(folder, name, damage):
    edit_tensors(folder, lambda t: t.update({name: damage(t[name])}) if damage else t.pop(name))
    with pytest.raises(ValueError, match=name):
        load(folder)


@pytest.mark.parametrize("scale", [torch.nan, 1e6])
def test_a_scale_that_cannot_be_held_is_named(folder, scale):
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.scales"][3].fill_(scale))
    with pytest.raises(ValueError, match=f"{UP}.* scale"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, r"has model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"quantization": {"bits": 4, "group_size": 64, UP: {"bits": 8}}}, UP),
        ({"quantization": {"bits": 4, "group_size": 64, "mode": "ternary"}}, "the ternary mode"),
        ({"model_type": "gpt_neox"}, "MLX's own version of the gpt_neox architecture"),
    ],
    ids=str,
)
def test_a_config_that_does_not_match_is_refused(folder, change, message):
    edit_config(folder, lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_cut_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        load(folder)


@pytest.mark.slow
@may_round
def test_smollm2(tmp_path, capsys):
    weights = huggingface_hub.hf_hub_download(SMOLLM2, "model.safetensors")
    folder = convert(Path(weights).parent, tmp_path / "mlx")
    model, tokenizer = mq.load(folder, device="cpu")
    assert set(errors_and_formats(model, folder)) == {(0, "q4_1")}
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    tokens = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(tokens[0, -3:], mlx_logits(folder, tokens[:, :-1])[0, -3:].argmax(1))
    assert mq.explain(model).recorded
    for output in ("saved", "model.gguf"):
        assert run(capsys, "quantize", str(folder), str(tmp_path / output))[0] == 0
        assert_same_weights(load(tmp_path / output), model)


@pytest.mark.parametrize(
    ("family", "message"),
    [("qwen3_moe", "MLX's own names"), ("qwen3_5", "lacks"), ("lfm2", r"conv\.weight is")],
)
def test_floats_that_mlx_has_rearranged_are_refused(family, message, tmp_path):
    folder = convert(save_family(family, tmp_path / "float"), tmp_path / "mlx", quantize=False)
    with pytest.raises(ValueError, match=message):
        mq.load(folder)


def test_no_empty_bar_follows_the_repacking(tmp_path, capsys):
    folder = convert(save_family("llama", tmp_path / "float"), tmp_path / "mlx")
    mq.load(folder)
    assert "Loading weights" not in capsys.readouterr().err
    mq.load(tmp_path / "float")
    assert "Loading weights" in capsys.readouterr().err
