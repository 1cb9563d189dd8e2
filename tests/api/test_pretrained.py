"""`from_pretrained` with a MetalQConfig, `save_pretrained`, and loading what it wrote."""

import copy
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.models import decoded_twin, save_tiny_model, tiny_model
from tests.support.references import relative_error
from tests.support.targets import DEVICES, parametrize

IDS = torch.arange(3, 24).view(1, -1)
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": False},
    "gemma3_text": {},
    "gpt2": {},
    # Stored an expert at a time, and merged while loading.
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1"


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.cpu()


def assert_same_model(model, expected):
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )
    assert [type(m) for m in model.modules()] == [type(m) for m in expected.modules()]
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    assert torch.equal(logits(model), logits(expected.to(model.device)))


def load(folder, *recipe, kind=AutoModelForCausalLM, **settings):
    if recipe:
        settings["quantization_config"] = mq.MetalQConfig(*recipe)
    return kind.from_pretrained(folder, **settings)


@pytest.fixture
def in_float(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def saved(tmp_path):
    model = tiny_model()
    mq.quantize_model(model, "q4_0")
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@parametrize("kind", FAMILIES)
def test_packing_while_loading_equals_packing_afterwards_and_both_reload(kind, tmp_path):
    tiny_model(kind, **FAMILIES[kind]).save_pretrained(tmp_path / "float")
    patched = load(tmp_path / "float")
    mq.quantize_model(patched)
    loaded = load(tmp_path / "float", "q4_k_m")
    assert_same_model(loaded, patched)
    for name, model in {"patched é": patched, "loaded": loaded}.items():
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
        assert_same_model(load(tmp_path / name), patched)


def test_the_config_takes_quantize_models_arguments_and_can_be_used_again(in_float, tmp_path):
    importance = {"model.layers.0.mlp.up_proj.weight": torch.rand(64) ** 4}
    settings = ("Q4_0", "o_proj", {"layers.1": "q8_0", "down_proj": "iq4_nl"}, importance)
    patched, config = load(in_float), mq.MetalQConfig(*settings)
    mq.quantize_model(patched, *settings)
    for _ in range(2):
        model = AutoModelForCausalLM.from_pretrained(in_float, quantization_config=config)
        assert_same_model(model, patched)
    model.save_pretrained(tmp_path / "out")
    again = load(tmp_path / "out").config.quantization_config
    assert (again.format, again.skip) == ("q4_0", ["o_proj"])
    assert list(again.overrides.items()) == list(config.overrides.items())
    with pytest.raises(ValueError, match="unknown format or recipe 'q9'"):
        mq.MetalQConfig("q9")


@parametrize("device", DEVICES)
@parametrize("dtype", [torch.float16, torch.bfloat16])
def test_device_map_and_dtype(in_float, saved, device, dtype):
    for arguments in ([in_float, "q8_0"], [saved]):
        model = load(*arguments, device_map=device, dtype=dtype)
        assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
        assert {p.dtype for p in model.parameters()} == {torch.uint8, dtype}
        assert logits(model).dtype == dtype
        assert relative_error(logits(model), logits(load(*arguments))) < 3e-2


def test_an_automatic_device_map_counts_packed_bytes_and_never_offloads(in_float):
    size = sum(p.nbytes for p in load(in_float, "q4_0").parameters())
    model = load(in_float, "q4_0", device_map="auto", max_memory={"cpu": 2 * size})
    assert isinstance(model.lm_head, mq.QuantLinear)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(in_float, "q4_0", device_map={"model": "cpu", "lm_head": "disk"})


def test_a_layer_under_an_accelerate_hook_uses_the_packed_kernel():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    plain = tiny_model("granitemoe", num_local_experts=4)
    hooked = copy.deepcopy(plain)
    for module in hooked.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    for model in (plain, hooked):
        mq.quantize_model(model, "q4_0")
    assert torch.equal(logits(hooked), logits(plain))


def test_a_pipeline(tmp_path):
    folder = save_tiny_model(tmp_path)
    settings = {"quantization_config": mq.MetalQConfig("q8_0")}
    pipeline = transformers.pipeline("text-generation", folder, model_kwargs=settings)
    assert isinstance(pipeline.model.lm_head, mq.QuantLinear)
    (result,) = pipeline("Hello", max_new_tokens=3, do_sample=False)
    assert len(result["generated_text"]) > len("Hello")


@parametrize("kind", ["llama", "gemma3_text", "gpt2", "gpt_oss"])
def test_dequantize_gives_the_float_model_with_the_decoded_weights(kind, tmp_path):
    original = tiny_model(kind, **FAMILIES[kind])
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q4_0")
    model.save_pretrained(tmp_path / "packed")
    twin = decoded_twin(original, model)
    for packed in (model, load(tmp_path / "packed")):
        assert_same_model(packed.dequantize(), twin)
        packed.save_pretrained(tmp_path / "float")
        assert "metalq" not in (tmp_path / "float" / "config.json").read_text()
        assert_same_model(load(tmp_path / "float"), twin)


def test_what_is_saved_describes_the_layers_as_they_are_then(in_float, tmp_path):
    model = load(in_float, "q4_0", ["mlp"])
    with pytest.warns(UserWarning, match="packed layers keep their format"):
        mq.quantize_model(model, "iq4_nl")
    model.to(torch.bfloat16).save_pretrained(tmp_path / "out")
    again = load(tmp_path / "out")
    assert again.model.layers[0].mlp.up_proj.format == "iq4_nl"
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_loads_under_another_head(in_float, saved):
    assert torch.equal(
        transformers.AutoModel.from_pretrained(saved)(IDS)[0], load(saved).model(IDS)[0]
    )
    for arguments in ([saved], [in_float, "q4_0"]):
        classifier = load(*arguments, kind=transformers.AutoModelForSequenceClassification)
        assert isinstance(classifier.model.embed_tokens, mq.QuantEmbedding)
        # A new head has yet to be trained.
        assert type(classifier.score) is nn.Linear
        assert logits(classifier).isfinite().all()


@pytest.mark.parametrize("head", [{"overrides": {"lm_head": "iq4_nl"}}, {"skip": "lm_head"}, {}])
def test_matrices_that_the_config_ties_but_the_model_keeps_apart(head, tmp_path):
    model = tiny_model()
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    mq.quantize_model(model, "q4_0", **head)
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


def test_the_base_of_a_packed_model_saves_by_itself(in_float, tmp_path):
    patched = load(in_float)
    mq.quantize_model(patched, "q4_0")
    for model in (patched, load(in_float, "q4_0")):
        model.model.save_pretrained(tmp_path / "base")
        assert_same_model(load(tmp_path / "base"), model)


def test_a_float_model_saved_with_a_packed_ones_config(saved, tmp_path):
    AutoModelForCausalLM.from_config(load(saved).config).save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match=r"is in float.*remove quantization_config"):
        load(tmp_path / "float")


def test_a_pickle_names_nothing_private(in_float, tmp_path):
    model = load(in_float, "q4_0")
    stored = pickle.dumps(model)
    assert not [text for _, text, _ in pickletools.genops(stored) if "metalq._" in str(text)]
    pickle.loads(stored).save_pretrained(tmp_path / "out")
    assert_same_model(load(tmp_path / "out"), model)


@pytest.mark.slow
@parametrize("first", ["torch_metalq", "transformers.modeling_utils"])
def test_importing_the_package_is_enough_and_does_not_import_transformers(first):
    script = f"""
import sys, {first}
assert ("transformers" in sys.modules) == {first != "torch_metalq"}
import torch_metalq, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(VERSION_1)!r})
assert isinstance(model.lm_head, torch_metalq.QuantLinear)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


UP = "model.layers.1.mlp.up_proj.weight"


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(format_version=3), "format_version 3.*upgrade torch-metalq"),
        (lambda c: c.pop("formats"), "does not list its formats"),
        (lambda c: c["formats"].update({UP: "q9"}), "unknown format 'q9'"),
        (lambda c: c["formats"].update({UP: "q8_0"}), rf"{UP} is .*\[96, 36\].*q8_0 blocks"),
        (lambda c: c["formats"].pop(UP), f"{UP} is .* gives it no format"),
    ],
)
def test_a_config_that_does_not_fit(saved, edit, message):
    config = json.loads((saved / "config.json").read_text())
    edit(config["quantization_config"])
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_a_checkpoint_from_before_transformers_renamed_a_module(tmp_path):
    model = tiny_model("mixtral", **FAMILIES["mixtral"])
    mq.quantize_model(model, "q4_0")
    model.save_pretrained(tmp_path)
    old = (".mlp.", ".block_sparse_moe.")
    edit_tensors(tmp_path, lambda t: t.update({k.replace(*old): t.pop(k) for k in list(t)}))
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(*old))
    assert_same_model(load(tmp_path), model)


def test_a_missing_packed_weight(saved):
    edit_tensors(saved, lambda tensors: tensors.pop(UP))
    with pytest.raises(ValueError, match=f"lacks the packed weight {UP}"):
        load(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t[UP][3].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda t: t.update({UP: t[UP][:, :32].clone()}), rf"{UP} is \[96, 32\] in the checkpoint"),
    ],
)
def test_a_float_weight_that_cannot_be_packed(in_float, edit, message):
    edit_tensors(in_float, edit)
    with pytest.raises(ValueError, match=message):
        load(in_float, "q4_0")


@parametrize("format, message", [("q2_0", "ternary"), ("iq2_xs", "without importance")])
def test_loading_gives_quantize_models_warnings(tmp_path, format, message):
    tiny_model(hidden_size=256, num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=message) as caught:
        load(tmp_path, format)
    assert sum(message in str(warning.message) for warning in caught) == 1
