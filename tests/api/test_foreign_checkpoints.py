"""GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 checkpoints, against their makers' own decoders."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import torch_metalq as mq
from tests.support.command import run
from tests.support.generating import generate, prompts
from tests.support.gguf_fixtures import fixture
from tests.support.mlx_folders import edit_config, edit_tensors, save_family, save_small_tokenizer
from tests.support.mtp import make_predictable, save_with_head
from tests.support.references import relative_error
from tests.support.targets import DEVICES

MADE = Path(__file__).parents[1] / "fixtures" / "foreign"
IDS = torch.tensor([[5, 17, 30, 2, 9]])
UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.mlp.experts.1"
# Our format, and the error that is allowed.
CASES = {
    "gptq-4-experts": ("q4_0", 0),
    "gptq-4-asymmetric": ("q5_0", 0),
    "gptq-3": ("q4_0", 0),
    "gptq-8": ("q8_0", 0),
    "awq": ("q5_0", 0),
    "auto-round-2": ("q4_0", 0),
    "w4a16": ("q4_0", 0),
    "w4a16-asymmetric": ("q5_0", 0),
    "w8a8": ("q8_0", 0),
    "mxfp4": ("mxfp4", 0),
    # Its maker decodes it to bfloat16.
    "nvfp4": ("nvfp4_scaled", 2**-8),
    "fp8-channel": ("q8_0", 0.007),
    "fp8-block": ("q8_0", 0.007),
}


@pytest.fixture
def made(tmp_path):
    def copy(case):
        folder = shutil.copytree(MADE / case, tmp_path / case)
        save_small_tokenizer(folder)
        return folder

    return copy


def load(folder, **settings):
    return mq.load(folder, device="cpu", **settings)[0]


def set_method(folder, **settings):
    edit_config(folder, lambda config: config["quantization_config"].update(settings))


def formats_of(model):
    formats = model.config.quantization_config.to_dict()["formats"]
    return {format for key, format in formats.items() if ".layers." in key}


def worst_error(model, case):
    weights, errors = model.dequantize().state_dict(), []
    for name, expected in load_file(MADE / case / "decoded.safetensors").items():
        if ".experts." in name:
            module, expert, projection = name.rsplit(".", 2)
            gate, up = weights[f"{module}.gate_up_proj"][int(expert)].chunk(2)
            down = weights[f"{module}.down_proj"][int(expert)]
            weights[f"{name}.weight"] = {"gate_proj": gate, "up_proj": up}.get(projection, down)
        errors.append(relative_error(weights[f"{name}.weight"][::13], expected))
    assert len(errors) >= 7
    return max(errors)


@pytest.mark.parametrize("case", CASES)
def test_weights_equal_their_makers(made, case):
    format, bound = CASES[case]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        model = load(made(case))
    assert sum("no format holds" in str(each.message) for each in heard) == case.startswith("fp8")
    assert formats_of(model) == {format}
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert worst_error(model, case) <= bound


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["gptq-4-experts", "gptq-8"])
def test_it_is_an_ordinary_packed_model(made, case, device, tmp_path, capsys):
    folder = made(case)
    model, _ = mq.load(folder, device=device, dtype=torch.float32)
    model.generate(IDS.to(device), max_new_tokens=3, min_new_tokens=3)
    assert mq.explain(model).recorded
    assert run(capsys, "quantize", str(folder), str(tmp_path / "saved"))[0] == 0
    saved = load(tmp_path / "saved")
    assert worst_error(saved, case) == 0
    with torch.no_grad():
        assert relative_error(model(IDS.to(device)).logits.cpu(), saved(IDS).logits) < 0.05


def test_gptqs_versions_agree_even_where_a_zero_point_borrows(made):
    """GPTQModel makes version 1 by taking 0x11111111 from each word of version 2."""
    folder, ones = made("gptq-4-asymmetric"), 0x11111111

    def add(tensors, amount):
        tensors |= {key: words + amount for key, words in tensors.items() if "qzeros" in key}

    edit_tensors(folder, lambda tensors: add(tensors, ones))
    set_method(folder, checkpoint_format="gptq_v2")
    assert worst_error(load(folder), "gptq-4-asymmetric") == 0
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.qzeros"].bitwise_and_(~0xF0))
    expected = load(folder).state_dict()
    edit_tensors(folder, lambda tensors: add(tensors, -ones))
    set_method(folder, checkpoint_format="gptq")
    torch.testing.assert_close(load(folder).state_dict(), expected, rtol=0, atol=0)


def test_eight_bits_with_zero_points_are_rounded(made):
    folder = made("gptq-8")
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.qzeros"].sub_(20 * 0x01010101))
    set_method(folder, sym=False)
    with pytest.warns(UserWarning, match=f"no format holds 1 .* in {UP}"):
        weight = load(folder).dequantize().get_submodule(UP).weight
    shift = 20 * load_file(folder / "model.safetensors")[f"{UP}.scales"].T[::13].float()
    expected = load_file(folder / "decoded.safetensors")[UP] + shift
    assert relative_error(weight[::13], expected) < 0.007


def test_what_autogptq_adds_is_passed_over(made):
    def add(tensors):
        tensors[f"{UP}.bias"] = torch.zeros(64, dtype=torch.float16)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    folder = made("gptq-8")
    edit_tensors(folder, add)
    # With one group, act-order leaves the columns where they were.
    set_method(folder, desc_act=True)
    model = load(folder)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert worst_error(model, "gptq-8") == 0


def in_fp8(tensors, block):
    for key in [key for key in tensors if key.endswith("_proj.weight") and "mtp" not in key]:
        weight = tensors[key].float()
        rows, columns = block or weight.shape
        tiles = weight.view(len(weight) // rows, rows, -1, columns)
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (tiles / scales).view_as(weight).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0] if block else scales.squeeze()


def assert_close_to_transformers(model, folder, config, bound):
    settings = {"quantization_config": config, "dtype": torch.float32}
    expected = AutoModelForCausalLM.from_pretrained(folder, **settings).state_dict()
    weights = model.dequantize().state_dict()
    assert weights.keys() == expected.keys()
    assert max(relative_error(weights[key], expected[key].float()) for key in weights) <= bound


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", [16, 32]), ("llama", None)])
def test_fp8_is_as_transformers_decodes_it(tmp_path, family, block):
    folder = save_family(family, tmp_path)
    edit_tensors(folder, lambda tensors: in_fp8(tensors, block))
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_config(folder, lambda config: config.update(quantization_config=method))
    with pytest.warns(UserWarning, match="FP8 checkpoint's matrices exactly.* q8_0"):
        model = load(folder)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert_close_to_transformers(model, folder, config, 0.007)


def test_gpt_oss_is_as_transformers_decodes_it(tmp_path):
    model = load(save_family("gpt_oss", tmp_path))
    assert formats_of(model) == {"mxfp4", "bf16"}
    assert_close_to_transformers(model, tmp_path, transformers.Mxfp4Config(dequantize=True), 0)


def test_gpt_oss_becomes_a_gguf_file(tmp_path):
    model = load(save_family("gpt_oss", tmp_path))
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen3")), tmp_path / "model.gguf")
    expected = model.state_dict()
    torch.testing.assert_close(load(tmp_path / "model.gguf").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:no format holds")
@pytest.mark.usefixtures("always_drafting")
def test_an_mtp_head_that_was_left_in_float_drafts(tmp_path):
    folder = make_predictable(save_with_head("qwen3_5_text", tmp_path / "fp8"))
    save_small_tokenizer(folder)
    edit_tensors(folder, lambda tensors: in_fp8(tensors, None))
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    load(folder).save_pretrained(tmp_path / "saved")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    generate(model, prompts(7, batch=1, padding=0), {"use_mtp": True, "max_new_tokens": 30})
    assert mq.explain(model).accepted_tokens > 0


def test_it_is_repacked_once_and_its_warning_is_kept(made, tmp_path, monkeypatch, capsys):
    folder, models = made("fp8-block"), []
    # The native code is built, or found, before the cache moves.
    mq.quantize(torch.ones(1, 32), "q8_0")
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_METALQ_MODEL_CACHE")
    for is_first in (True, False):
        with pytest.warns(UserWarning, match="no format holds 7"):
            models.append(load(folder).state_dict())
        assert ("Repacking" in capsys.readouterr().err) == is_first
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_from_pretrained_takes_it_with_a_config_that_has_no_method(made):
    folder = made("awq")
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    settings = {"config": config, "quantization_config": mq.MetalQConfig(), "dtype": torch.float32}
    assert worst_error(AutoModelForCausalLM.from_pretrained(folder, **settings), "awq") == 0


def scheme(**weights):
    return {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("gptq", {"bits": 4, "group_size": 128, "desc_act": True}, "GPTQ and act-order"),
        ("gptq", {"bits": 4, "checkpoint_format": "marlin"}, "the marlin layout"),
        ("awq", {"bits": 4, "version": "GEMV"}, "AWQ and the gemv layout"),
        ("compressed-tensors", scheme(actorder="group"), "act-order"),
        ("compressed-tensors", {"format": "marlin-24"}, "the marlin-24 layout"),
        ("compressed-tensors", scheme() | {"transform_config": {"config_groups": {}}}, "rotations"),
        ("auto-round", {"bits": 4, "data_type": "mx_fp"}, "weights of mx_fp"),
        ("bitsandbytes", {"load_in_4bit": True}, "bitsandbytes"),
        (None, {"load_in_8bit": True}, "bitsandbytes"),
        ("hqq", {}, "hqq"),
    ],
)
def test_the_config_alone_is_enough_to_refuse(tmp_path, method, settings, cause):
    config = {"model_type": "llama", "quantization_config": {"quant_method": method, **settings}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"is quantised with .*{cause}"):
        load(tmp_path)


def first_is(value):
    return lambda tensor: tensor.index_put((torch.tensor(0),), torch.tensor(value).to(tensor.dtype))


@pytest.mark.parametrize(
    ("case", "name", "damage"),
    [
        ("gptq-3", f"{UP}.qzeros", None),
        ("gptq-3", f"{UP}.qzeros", torch.zeros_like),
        ("gptq-3", f"{UP}.qweight", lambda words: words[:4]),
        ("gptq-3", f"{UP}.qweight", torch.Tensor.float),
        ("gptq-4-asymmetric", f"{UP}.scales", lambda scales: scales[:1]),
        ("gptq-4-asymmetric", f"{UP}.g_idx", lambda groups: groups.roll(1)),
        ("gptq-4-experts", f"{EXPERT}.up_proj.qweight", None),
        ("awq", f"{UP}.qweight", lambda words: words.T),
        ("w4a16", f"{UP}.weight_shape", lambda shape: shape + 1),
        ("w4a16-asymmetric", f"{UP}.weight_zero_point", None),
        ("w8a8", f"{UP}.weight_scale", None),
        ("fp8-block", f"{UP}.weight_scale", lambda scales: scales[:, :1]),
        ("fp8-channel", f"{UP}.weight", torch.Tensor.bfloat16),
        ("fp8-channel", f"{UP}.weight_scale", first_is(torch.inf)),
        ("mxfp4", f"{UP}.weight_scale", first_is(255)),
        ("nvfp4", f"{UP}.weight_global_scale", torch.zeros_like),
    ],
)
def test_damage_is_named(made, case, name, damage):
    folder = made(case)
    edit_tensors(folder, lambda t: t.update({name: damage(t[name])}) if damage else t.pop(name))
    with pytest.raises(ValueError, match=name.rpartition(".")[0]):
        load(folder)


@pytest.mark.parametrize(("lost", "message"), [("", ""), ("gate_proj", "the gate of ")])
def test_a_missing_expert_is_named(made, lost, message):
    folder = made("gptq-4-experts")
    edit_tensors(folder, lambda t: [t.pop(key) for key in list(t) if f"{EXPERT}.{lost}" in key])
    with pytest.raises(ValueError, match=f"lacks {message}expert 1 in model.layers.0.mlp"):
        load(folder)


def test_zero_points_that_the_config_denies_are_named(made):
    folder = made("w4a16-asymmetric")
    set_method(folder, **scheme(num_bits=4, group_size=32, symmetric=True))
    with pytest.raises(ValueError, match="weight_zero_point is not symmetric"):
        load(folder)


def test_a_config_and_weights_that_disagree_are_refused(made, tmp_path):
    folder = made("awq")
    edit_config(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="holds quantised weights, but its config"):
        load(folder)
    folder = save_family("llama", tmp_path / "float")
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    with pytest.raises(ValueError, match="is in float, but its config"):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"format": "q4_k"}, "already quantised"), ({"expert_budget": "50%"}, "first convert it")],
)
def test_what_cannot_apply_is_refused(made, settings, message):
    with pytest.raises(ValueError, match=message):
        load(made("gptq-4-experts"), **settings)
